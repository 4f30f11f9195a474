"""Measure when each of a stock DDP's gradients is ready, so that the report can predict a switch.

The hooks are there for a few early backward passes, and only while those run. They read, and never write.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.nn.parallel.distributed import DistributedDataParallel

from gradhooks._torch import stock
from gradhooks._torch.autograd import is_accumulator, is_plain_lookup, walk
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.ddp import plain_torch
from gradhooks.buckets.inspection import largest_magnitudes
from gradhooks.comm.stream import Readback, Stamp
from gradhooks.observe.run_log import RunLog
from gradhooks.planning.compaction import evidence, guess
from gradhooks.strategies.cost import SMALLEST_TABLE_BYTES
from gradhooks.telemetry.records import ParameterTiming

# Counted in synchronised passes. Values are read in a pass of their own, which keeps the times true.
_READS_VALUES, _TIMED = 2, range(3, 8)


@dataclass
class _Pass:
    began: Stamp
    ready: dict[str, Stamp] = field(default_factory=dict)
    dense_ready: dict[str, Stamp] = field(default_factory=dict)  # of a tied embedding, without its rows
    row_bytes: dict[str, int] = field(default_factory=lambda: defaultdict(int))


class DDPProfile:
    def __init__(self, log: RunLog, fail: Callable[[Exception], None]) -> None:
        self._log, self._clock, self._fail = log, log.timeline.clock, fail
        self._count, self._passes = -1, list[_Pass]()
        self._largest: dict[str, torch.Tensor] = {}  # the largest magnitude in each float32 gradient
        self._values: tuple[list[str], Readback] | None = None
        self._forms: dict[str, tuple[int, str]] = {}  # each gradient's bytes and dtype
        self._ddp: weakref.ref[DistributedDataParallel] | None = None

    def follow_backward(self, ddp: DistributedDataParallel, roots: Sequence[Node], hooks: ExitStack) -> None:
        """Before each synchronised backward. The caller closes `hooks` after it."""
        self._count += 1
        if not _READS_VALUES <= self._count < _TIMED.stop or not stock.reduces_plainly(ddp):
            return
        parameters = stock.reduced_parameters(ddp)
        if len({each.device for each in parameters.values()}) > 1:
            return
        self._forms = {n: (p.nbytes, str(p.dtype).removeprefix("torch.")) for n, p in parameters.items()}
        self._ddp = weakref.ref(ddp)
        current = _Pass(None)
        for name, parameter in parameters.items():
            hook = partial(self._safely, self._gradient_came, current, name)
            hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
        self._follow_tables(current, parameters, roots, hooks)
        if self._count in _TIMED:
            current.began = self._clock.now()
            self._passes.append(current)

    def record_if_complete(self) -> bool:
        """After each backward. Returns True once there is nothing more to do."""
        if self._largest:
            largest, self._largest = self._largest, {}
            self._values = list(largest), Readback(torch.cat([*largest.values()]), self._clock)
        if self._count < _TIMED.stop:
            return False
        ddp = self._ddp() if self._ddp else None
        if not self._passes or ddp is None or stock.reduced_parameters(ddp).keys() != self._forms.keys():
            return True
        if not self._clock.passed(stamp for each in self._passes for stamp in each.ready.values()):
            return False
        timings = sorted(self._timings(), key=lambda each: each["ready"] or float("inf"))
        buckets = stock.ddps_buckets(ddp, [each["name"] for each in timings])
        self._log.stock_plan([(sum(self._forms[name][0] for name in names), names) for names in buckets])
        backward_ms = max(each["ready"] or 0.0 for each in timings)
        self._log.profile(self._log.steps.number, backward_ms, timings)
        return True

    def _follow_tables(
        self, current: _Pass, parameters: dict[str, torch.Tensor], roots: Sequence[Node], hooks: ExitStack
    ) -> None:
        """Our reducer can send an embedding's rows apart from the dense part that a tied layer adds."""
        large = {id(p): n for n, p in parameters.items() if p.nbytes >= SMALLEST_TABLE_BYTES and p.dim() == 2}
        users: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        for node in walk(roots) if large else ():
            for place, (child, _) in enumerate(node.next_functions):
                if child is not None and is_accumulator(child) and id(child.variable) in large:  # type: ignore[attr-defined]
                    users[large[id(child.variable)]].append((node, place))  # type: ignore[attr-defined]
        for name, nodes in users.items():
            if parameters[name].dtype == torch.float32 and any(is_plain_lookup(node) for node, _ in nodes):
                for node, place in nodes:
                    came = self._rows_came if is_plain_lookup(node) else self._dense_part_came
                    hooks.callback(
                        node.register_hook(partial(self._safely, came, current, name, place)).remove
                    )

    @hidden_from_dynamo
    def _safely(self, hook: Callable[..., None], *arguments: object) -> None:
        try:
            with plain_torch(), torch.no_grad():
                hook(*arguments)
        except Exception as error:
            self._fail(error)

    def _gradient_came(self, current: _Pass, name: str, parameter: torch.Tensor) -> None:
        if self._count in _TIMED:
            current.ready[name] = self._clock.now()
        elif name not in self._largest:
            self._read_value(name, parameter.grad)

    def _rows_came(self, current: _Pass, name: str, place: int, _: object, rows: Sequence[Any]) -> None:
        current.row_bytes[name] += 0 if rows[0] is None else rows[0].nbytes

    def _dense_part_came(
        self, current: _Pass, name: str, place: int, grads: Sequence[Any], _: object
    ) -> None:
        if self._count in _TIMED:
            current.dense_ready[name] = self._clock.now()
        else:
            self._read_value(name, grads[place])

    def _read_value(self, name: str, grad: torch.Tensor | None) -> None:
        if type(grad) is torch.Tensor and grad.dtype == torch.float32 and not grad.is_sparse:
            self._largest[name] = largest_magnitudes([grad])

    def _timings(self) -> list[ParameterTiming]:
        sizes = {name: nbytes for name, (nbytes, dtype) in self._forms.items() if dtype == "float32"}
        names, values = (self._values[0], self._values[1].value()) if self._values else ([], None)
        largest = dict(zip(names, values or (), strict=False))
        fitting = guess([evidence([(largest, False)], list(sizes))], sizes) if largest else None
        timings = []
        for name, (nbytes, dtype) in self._forms.items():
            rows = [each.row_bytes[name] for each in self._passes if name in each.row_bytes]
            timing: ParameterTiming = {
                "name": name,
                "bytes": nbytes,
                "dtype": dtype,
                "ready": self._median_ms([(each.began, each.ready.get(name)) for each in self._passes]),
                "dense_ready": self._median_ms(
                    [(each.began, each.dense_ready.get(name)) for each in self._passes]
                ),
                "row_bytes": min(round(median(rows)), nbytes) if rows else None,
            }
            if fitting is not None and name in fitting.names:
                timing["fits"] = fitting.dtype
            timings.append(timing)
        return timings

    def _median_ms(self, spans: Sequence[tuple[Stamp, Stamp]]) -> float | None:
        times = [self._clock.elapsed_ms(began, [ended])[0] for began, ended in spans if ended is not None]
        return round(median(times), 3) if times else None
