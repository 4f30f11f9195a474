"""One wrapper's part in one backward pass: from the first hook until each `.grad` is the mean."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradhooks.buckets.narrowing import Narrower
from gradhooks.buckets.packing import Packer
from gradhooks.buckets.placed import PlacedGradients
from gradhooks.reducer import weighting
from gradhooks.reducer.interfaces import PassObserver, ReducedModule
from gradhooks.reducer.launch_queue import LaunchQueue
from gradhooks.reducer.precision import scale_all
from gradhooks.reducer.reports import ModuleReport, Weighted, from_bits, to_bits
from gradhooks.reducer.scatter.packing import ParcelPacker
from gradhooks.reducer.scatter.parcel import Parcel
from gradhooks.reducer.scatter.result import ScatteredResult
from gradhooks.reducer.unbucketed import UnbucketedGradients


class ModuleBackward:
    """For a replica that is not stale."""

    def __init__(
        self,
        replica: ReducedModule,
        queue: LaunchQueue,
        in_backward: bool,
        observer: PassObserver,
        joined: bool,
    ) -> None:
        self._replica, self._queue, self.observer = replica, queue, observer
        reducer = self._reducer = replica.reducer
        self._unused: set[int] = set()  # the slots that no rank had a gradient for
        self.weighted: list[int] = [] if joined else [_how_weighted(replica)]
        self._weighting: weighting.Weighting | None = None  # once the ranks know that this step is weighted
        self._by_items: torch.Tensor | None = None  # turns the mean over ranks into that over items
        observer.backward_began()
        for channel in reducer.channels.values():
            channel.stream.note_producer()  # claiming may write the buffer
        scatters = queue.scatters(reducer)
        (reducer.buffer.release if scatters else reducer.buffer.claim)(reducer.layout)
        self._scattered: dict[int, torch.Tensor] | None = None  # the means, once a reduce-scatter is complete
        self._placed = PlacedGradients(reducer.shards, reducer.buffer.views)
        spent = observer.optimizer_steps > 0 and self._placed.found_means
        self.origins = [replica.origin(spent)] if in_backward else []
        self._narrower: Narrower | None = None
        if reducer.has_compact_hop and not observer.captured:
            comm, check = replica.comm, observer.inspector.check
            self._narrower = Narrower(reducer.buffer, reducer.channels, check, comm.world, comm.waits)
        make_packer: Callable[..., Packer] = partial(ParcelPacker, reducer.scatter) if scatters else Packer
        self._packer = make_packer(
            reducer.buffer,
            reducer.shards,
            reducer.bucket_reducer.scale,
            reducer.channels,
            observer.inspector,
            self._narrower,
        )
        for bucket in reducer.queue if queue.sent_as_zeros else ():
            if bucket in queue.sent_as_zeros:
                self._packer.pass_over(bucket)
        self._unbucketed = UnbucketedGradients(reducer, self._packer, replica.comm.world)
        queue.admit(reducer, self._packer, observer.detailed)
        clock = observer.arrival_clock()
        reducer.hold_back_hooked_gradients()
        reducer.readiness.start(partial(queue.batch_arrived, reducer), clock, in_backward)
        if in_backward:
            reducer.readiness.use_fast_hooks(reducer.accumulators.will_run_here)
        reducer.fast_paths.start(self._packer, clock)

    def backward_ended(self) -> None:
        self._reducer.readiness.catch_up()
        self._reducer.accumulators.after_backward()
        self.observer.backward_ended(self._packer.seconds)

    def report(self) -> ModuleReport:
        """Seal the buckets, and say what is missing from them and what lies outside."""
        reducer, replica, count = self._reducer, self._replica, len(self._reducer.names)
        for bucket in reducer.queue:
            if bucket not in self._queue.sent:
                self._packer.seal(bucket)
                self._packer.catch_up()
        for channel in reducer.channels.values():
            channel.stream.before_reading(())  # another stream may still be checking gradients
        if self._narrower:
            self._narrower.read_answers()
        misfits = self._narrower.misfits if self._narrower else {}
        dense, sparse = self._unbucketed.find()
        self._buffers = [] if self.observer.captured else replica.synced_buffers()
        fetched, fetched_by, norm_orders = reducer.scatter.before_report()
        return ModuleReport(
            absent=to_bits(self._packer.absent, count),
            unbucketed=to_bits(dense, count),
            cut_off=to_bits(misfits, count if reducer.has_compact_hop else 0),
            sparse=sparse,
            rows=reducer.fast_paths.row_counts(),
            missed=reducer.fast_paths.missed(),
            buffers=[replica.buffer_sync.announce(self._buffers)],
            origins=self.origins,
            weighted=self.weighted,
            fetched=to_bits(fetched, len(reducer.scatter.splits)),
            fetched_by=fetched_by,
            norm_orders=norm_orders,
            **self.observer.observations(),
        )

    def send_rest(self, report: ModuleReport, root: int) -> None:
        """With the merge of all ranks' reports in hand, submit all that is still to be sent."""
        reducer, self._unused = self._reducer, set(from_bits(report.absent))
        for bucket in reducer.queue:
            if bucket not in self._queue.sent and (
                reducer.bucket_reducer.comm_hook or not self._unused.issuperset(bucket.numbers)
            ):
                self._queue.start_grad_sync(reducer, bucket)
        reducer.scatter.add_orders(report.norm_orders)
        for parcel in self._parcels():  # another stream may have allocated it
            self._packer.stream(parcel.mean.device).before_reading((parcel.mean,))
        if self._narrower:
            self._unbucketed.repair(from_bits(report.cut_off), self._narrower.misfits)
        self._unbucketed.send(from_bits(report.unbucketed), report.sparse)
        for number, ids, rows in reducer.fast_paths.rows_to_send(report.rows):
            self._unbucketed.send_rows(number, ids, rows)
        if Weighted.YES in report.weighted:
            self._weighting = self._replica.weighting()
            self._weighting.send(active=bool(self.weighted))
        if self._buffers and len(report.buffers) == 1:
            self._replica.buffer_sync.send(self._buffers, root)

    def complete_reduction(self) -> None:
        """Collective, with all transfers waited for. The peers do this even if backward has raised."""
        self._by_items = self._weighting.factor() if self._weighting else None
        if isinstance(self._packer, ParcelPacker):
            comm = self._replica.comm
            result = ScatteredResult(comm, self._reducer, self._parcels(), self._unused)
            result.add(self._unbucketed)
            if self._by_items is not None:
                result.scale(self._by_items)
            self._scattered = result.gradients(f"gradients {comm.traffic.rounds} of {self._replica.number}")

    def finish_grad_sync(self, factor: float) -> None:
        """With the reduction complete, put each mean in `.grad`. One that no rank had stays None."""
        parameters, by_items = self._reducer.shards, self._by_items
        means, self._scattered = self._whole_means() if self._scattered is None else self._scattered, None
        for number, mean in means.items():
            parameters[number].grad = mean
        for parameter in parameters if factor != 1 and by_items is None else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        self._placed.fill(replaced=self._packer.histories)
        for number, local in self._packer.histories.items():
            with torch.enable_grad():
                local = local if by_items is None else (local * by_items.to(local.device)).to(local.dtype)
                parameters[number].grad = _MeanWithHistory.apply(local, parameters[number].grad)

    def close(self, report: ModuleReport | None, measured: bool) -> None:
        """Local. `report` is None if the pass failed. `measured` is false if a rank only stood in."""
        reducer = self._reducer
        transfers = [self._queue.sent[bucket] for bucket in reducer.queue if bucket in self._queue.sent]
        self.observer.close(
            report, measured, transfers, self._unbucketed.nbytes, self._unbucketed.repaired_bytes
        )
        reducer.readiness.stop(learn=report is not None and measured)
        reducer.fast_paths.stop()
        self._placed.put_back()

    def _parcels(self) -> list[Parcel]:
        """Those that have been sent, if this pass scatters."""
        if not isinstance(self._packer, ParcelPacker):
            return []
        parcels = self._packer.parcels | self._queue.sent_as_zeros
        return [parcels[bucket] for bucket in self._reducer.queue if bucket in self._queue.sent]

    def _whole_means(self) -> dict[int, torch.Tensor]:
        """By parameter number, after an all-reduce. Most are views of the buffer."""
        reducer, unused, views = self._reducer, self._unused, self._reducer.buffer.views
        for bucket in reducer.queue if self._queue.sent_as_zeros else ():
            if bucket in self._queue.sent_as_zeros:
                reducer.buffer.region(bucket).copy_(self._queue.sent_as_zeros[bucket])
        whole = self._unbucketed.results(self._base)
        if self._by_items is not None:
            apart = [grad for number, grad in whole.items() if grad is not views[number]]
            scale_all([*reducer.buffer.flat(), *apart], self._by_items)
        used = [number for number in reducer.queued if number not in unused] if unused else reducer.queued
        return dict(zip(used, map(views.__getitem__, used), strict=True)) | whole

    def _base(self, number: int, dense: bool) -> torch.Tensor | None:
        """What an unbucketed part is added to: its slot, cleared if no bucket has filled it."""
        reducer = self._reducer
        if not reducer.layout.has_slot(number):
            return None
        if number not in self._unused and not reducer.fast_paths.is_not_sent(number):
            return reducer.buffer.views[number]
        return reducer.buffer.views[number].zero_() if dense else None


def _how_weighted(replica: ReducedModule) -> Weighted:
    own = replica.last_weighting
    if own in weighting.running:
        return Weighted.YES
    return Weighted.MIXED if own is not None and own.awaits_reduction() else Weighted.NO


class _MeanWithHistory(torch.autograd.Function):
    """Under `create_graph`: the mean's value with the local gradient's history.

    A later backward through it is averaged again, which makes it the exact gradient through the mean.
    """

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
        return mean.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grads[0], None
