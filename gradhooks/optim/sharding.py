"""One optimizer's parameters in one process group: who steps which values, and how the ranks keep in step."""

import operator
import weakref
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import versions
from gradhooks._torch.patches import Holder
from gradhooks.comm.communicator import Communicator
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_kinds import Divisibility
from gradhooks.observe import loop
from gradhooks.optim import fingerprints, graphs
from gradhooks.optim.agreement import TOPIC, StepAgreement, StepInputs, digest, merge_proposals
from gradhooks.optim.entries import describe, from_description
from gradhooks.optim.gather import Gather, GatherBucket
from gradhooks.optim.partition import Owners, Size, into_buckets
from gradhooks.optim.share import Share, State, values_of
from gradhooks.optim.state import DividedState
from gradhooks.reducer.module_reducer import ModuleReducer
from gradhooks.reducer.reports import field_by_field, union
from gradhooks.replica.replica import Replica, replica_of
from gradhooks.sharded.publication import Publication
from gradhooks.sharded.split import owned_by, split_evenly
from gradhooks.sharded.tensor import ShardedTensor
from gradhooks.sharded.value import ShardedValue

WrittenGradients = dict[Share, torch.Tensor | None]
"""This rank's shares of the gradients that the optimizer has written in its step. None means cleared."""
_KEPT_LOADS = 3  # a script that loads many checkpoints between two steps must not fill the device


class _Intent(NamedTuple):
    """What a rank says before a step, with each field's merge."""

    proposal: Annotated[Sequence[Any], merge_proposals]
    order_of_use: Annotated[list[int], min]
    wanted: Annotated[list[str], union]


_merge_intents = field_by_field(_Intent)


class Sharding:
    def __init__(self, comm: Communicator, first: int) -> None:
        """`first` chooses the rank that wins ties."""
        assert comm.state_server is not None
        self.comm, self.gather, self.state = comm, Gather(), DividedState(comm)
        self._server = comm.state_server
        self.shares: list[Share] = []
        self._parameters: dict[str, torch.Tensor] = {}  # with the undivided, under names that are unique
        self._undivided: list[torch.Tensor] = []  # every rank steps these whole
        self._weights = fingerprints.Weights({})
        self._agreement, self._replayed = StepAgreement(comm), graphs.ReplayedState(comm, self.state)
        self._patches = Holder(graphs.captures_and_replays)
        self._owners, self._layout = Owners(comm.world, first), 0
        self._backwards: dict[Replica, int] = {}  # each one's count at the last step
        self._informed: weakref.WeakSet[ModuleReducer] = weakref.WeakSet()  # of the gradients needed whole
        self._stepped: list[Share] = []
        self._order: list[int] = []
        self._weight_versions: int | None = None  # after the last step
        self._descriptions: dict[str, list[Any]] = {}  # of the entries that have one owner, as last sent
        self._loaded: deque[str] = deque()  # the keys of the states that were loaded since the last step

    def add(
        self,
        replica: Replica,
        parameters: Mapping[str, torch.Tensor],
        divisibility: Divisibility,
        by_rows: Collection[str],
    ) -> list[Share]:
        """Local: divide these, which are in the module's order. No row is cut of those in `by_rows`."""
        config, comm, weights = replica.config.optimizer, self.comm, list(map(values_of, parameters.values()))
        sizes = [Size(w.nbytes, w.dtype, w.device) for w in weights]
        is_even = divisibility is Divisibility.ELEMENT
        if is_even:
            named = zip(parameters, weights, strict=True)
            splits = [split_evenly(w.shape, w.stride(), comm.world, name in by_rows) for name, w in named]
        else:
            owned = zip(self._owners.choose(sizes), weights, strict=True)
            splits = [owned_by(rank, w.shape, w.stride()) for rank, w in owned]
        prefix = self._enrol(replica, parameters)
        shares = [
            Share(parameter, prefix + name, comm.rank, config.master_weights, split, is_even)
            for (name, parameter), split in zip(parameters.items(), splits, strict=True)
        ]
        self.shares += shares
        self.gather.buckets += [
            GatherBucket(replica, [shares[n] for n in b], config.overlap)
            for b in into_buckets(sizes, comm.world)
        ]
        self._layout = digest([self._layout, *((share.name, share.split) for share in shares)])
        return shares

    def leave_whole(self, replica: Replica, parameters: Mapping[str, torch.Tensor]) -> None:
        """Local. Every rank steps these, and so needs their whole gradients."""
        self._enrol(replica, parameters)
        self._undivided += parameters.values()

    def catch_up(self) -> None:
        """Finish the last gather, and follow parameters that a newer wrapper has taken over."""
        self.gather.finish()
        for bucket in self.gather.buckets:
            bucket.replica = self._replica_of(bucket.shares[0].parameter) or bucket.replica
        replicas = [
            *(b.replica for b in self.gather.buckets),
            *filter(None, map(self._replica_of, self._undivided)),
        ]
        self._backwards = {r: self._backwards.get(r, 0) for r in replicas} or self._backwards

    def follow_memory(self) -> None:
        """Some parameter is new, or has other memory."""
        self._weights = fingerprints.Weights(self._parameters)
        self.gather.forget_views()

    def has_new_gradients(self) -> bool:
        """Whether a synchronised backward has run since the last step."""
        return any(replica.steps != steps for replica, steps in self._backwards.items())

    # A step.

    def begin_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Collective. No rank changes its share until all are here, so a peer can read it until then."""
        self._stepped = [share for share in self.shares if share.parameter.grad is not None]
        changes = self.state.changes(optimizer.state)
        changes |= self.state.not_yet_divided(self._stepped, optimizer.state)
        if self.comm.is_capturing():
            self._prepare_for_replays(state_has_changed=bool(changes))
        inputs = StepInputs(
            optimizer, self._parameters, self._weights, changes, self._origin(), self._backwards
        )
        has_edited = self._weight_versions != versions(self._parameters.values())
        said = self._agreement.propose(inputs, has_edited, self._doubts_gradients())
        mine = _Intent(said, self.gather.order_of_use(), self._server.wanted())
        meet = partial(self.comm.control.all_reduce_object, TOPIC, mine, _merge_intents)
        merged = _Intent(*loop.timed_wait("gather", meet))
        self._server.keep_only(merged.wanted)
        self._agreement.conclude(inputs, merged.proposal, partial(self.state.named, optimizer.state))
        self._ask_for_whole_gradients(optimizer)
        self._order, self._backwards = merged.order_of_use, {r: r.steps for r in self._backwards}
        self.state.publication.withdraw()
        self._replayed.forget_earlier()

    def end_step(
        self, state: dict[Any, State], used: Mapping[Share, State], written: WrittenGradients
    ) -> None:
        """Collective, once this rank has stepped. `used` has the items of state that its optimizer used."""
        self._server.keys.step_ended()
        self._loaded.clear()
        self.gather.start(self._order, set(self._stepped), may_overlap=not self.comm.is_capturing())
        self.tell_peers(state, used, written, self._stepped)
        self.state.publish(self._server.keys.after_step("state"))
        if written:
            self._show_gradients(written)

    def after_step(self, state: dict[Any, State]) -> None:
        """Once the step has let go of all that it was lent."""
        self._weight_versions = versions(self._parameters.values())
        self.state.step_ended(state)

    def tell_peers(
        self,
        state: dict[Any, State],
        used: Mapping[Share, State],
        written: WrittenGradients,
        stepped: Sequence[Share],
    ) -> None:
        """Collective if one rank steps some tensor for all. The others learn what its entry now holds."""
        owned, news = [share for share in stepped if not share.is_even], {}
        if not owned:
            return
        for share in filter(used.__contains__, owned):
            entry = state.get(share.parameter, {})
            gradient = "kept" if share not in written else "cleared" if written[share] is None else "written"
            items = describe({key: entry[key] for key in used[share]}, self.state.replaced)
            if (described := [items, list(entry), gradient]) != self._descriptions.get(share.name):
                news[share.name] = described
        meet = partial(self.comm.control.all_reduce_object, TOPIC, news, operator.or_)
        self._descriptions |= loop.timed_wait("gather", meet)
        for share in (share for share in owned if not share.is_stepped_here):
            assert share.split is not None
            items, keys, gradient = self._descriptions[share.name]
            entry = state.get(share.parameter, {})
            outlines = from_description(items, share.split.first_rank, share.parameter.device)
            self.state.show(share, outlines, self.state.divided_keys(share) - set(keys), entry)
            if entry:
                state[share.parameter] = entry
            if gradient != "kept":
                written[share] = None if gradient == "cleared" else values_of(share.parameter).new_empty(0)

    def state_loaded(self, numbers: dict[str, float]) -> None:
        """Local, with a number for each loaded tensor. A peer can still read the earlier state."""
        self._agreement.loaded = numbers
        self._loaded.append(self._server.keys.new_load(self._layout))
        self.state.publish(self._loaded[-1])
        self.state.forget_aliases()
        if len(self._loaded) > _KEPT_LOADS:
            self._server.published.pop(self._loaded.popleft(), None)

    def _enrol(self, replica: Replica, parameters: Mapping[str, torch.Tensor]) -> str:
        """Returns the prefix that makes their names unique."""
        prefix = "" if self._parameters.keys().isdisjoint(parameters) else f"{replica.number}:"
        while not self._parameters.keys().isdisjoint(prefix + name for name in parameters):
            prefix += ":"  # the module has got a new parameter in an old one's place
        self._parameters |= {prefix + name: parameter for name, parameter in parameters.items()}
        self._backwards.setdefault(replica, 0)
        self._informed.clear()
        return prefix

    def _replica_of(self, parameter: torch.Tensor) -> Replica | None:
        replica = replica_of(parameter)
        return replica if replica is not None and replica.comm is self.comm else None

    def _ask_for_whole_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """A captured step reads its gradients at fixed addresses, which only the gradient buffer has."""
        for reducer in (
            r.reducer for r in self._backwards if not r.is_deleted and r.reducer not in self._informed
        ):
            is_capturable = any(group.get("capturable") for group in optimizer.param_groups)
            if is_capturable:
                self._replayed.expect_capture()
            uneven = (share.parameter for share in self.shares if is_capturable or not share.is_even)
            whole = set(map(id, (*self._undivided, *uneven)))
            reducer.scatter.require_whole(n for n, p in enumerate(reducer.parameters) if id(p) in whole)
            self._informed.add(reducer)

    def _show_gradients(self, written: WrittenGradients) -> None:
        """The optimizer has changed its copies of these gradients, so `.grad` must show the change."""
        publication, values = Publication(self.comm, "the gradients", keeps_copies=True), {}
        for share, own in written.items():
            assert share.split is not None and share.parameter.grad is not None
            if own is not None:
                flat = own.reshape(-1) if share.is_even or not own.numel() else share.split.flat(own)
                values[share] = ShardedValue(
                    publication, share.name, share.split, flat.to(share.parameter.grad.dtype)
                )
            share.parameter.grad = None
        shares = {value.name: value.own_share(self.comm.rank) for value in values.values()}
        publication.publish(
            self._server.keys.after_step("gradients"), shares, {v.device for v in values.values()}
        )
        for share, value in values.items():
            share.parameter.grad = (
                dtensor.distributed_like(share.parameter, value.to_write())
                if share.is_distributed
                else ShardedTensor.of(value)
            )

    def _origin(self) -> dict[str, str]:
        """How the state is divided, and where it comes from, in words that all ranks must agree on."""
        return {
            "the parameters are": f"{len(self._parameters)} tensors (layout {self._layout:08x})",
            "the optimizer's state is": "newly loaded" if self._loaded else "not newly loaded",
        }

    def _doubts_gradients(self) -> bool:
        """They may not be the mean if they come from a local backward."""
        return not self.has_new_gradients() or any(replica.has_local_gradients for replica in self._backwards)

    # CUDA graphs.

    def _prepare_for_replays(self, state_has_changed: bool) -> None:
        if state_has_changed:
            raise UnsupportedError(
                "with optimizer.shard, a step cannot be captured in a CUDA graph just after the optimizer's "
                "state was replaced, since each replay would repeat that. Take one more step first."
            )
        if any(type(parameter.grad) is ShardedTensor for parameter in self._parameters.values()):
            raise UnsupportedError(
                "with optimizer.shard, this step cannot be captured in a CUDA graph without its backward. "
                "Capture both, or set optimizer.reduce_scatter = false."
            )
        self._replayed.is_being_captured(self._server.keys.captured_state())
