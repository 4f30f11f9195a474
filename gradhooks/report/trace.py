"""trace.json, in the Trace Event Format that Perfetto opens. Each rank is a process, on rank 0's clock."""

import json
import math
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

import numpy as np

from gradhooks.report import lines
from gradhooks.report.run import Attempt, Record, Run, Wrapper

MAX_STEP_EVENTS = 200_000
MAX_SPANS = 200_000
"""A larger run keeps its first and last steps, so that the file stays one that a browser can open."""

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
Event = dict[str, Any]


class Tracks:
    """Perfetto drops a slice that straddles another on its track, so such slices get tracks of their own."""

    def __init__(self, rank: int) -> None:
        self.rank, self.pid = rank, rank + 1  # Perfetto takes process 0 for the kernel's idle task
        self.numbers: dict[tuple[str, int], int] = {}
        self._open: dict[str, list[list[int]]] = {}  # the ends of the slices open on each lane of a track

    def slice(
        self, track: str, name: str, start_us: float, end_us: float, *, nests: bool, **args: Any
    ) -> Event:
        """Call in order of start, and for equal starts, longest first."""
        start = round(start_us)
        end = max(round(end_us), start)
        lanes = self._open.setdefault(track, [])
        for ends in lanes:
            while ends and ends[-1] <= start:
                ends.pop()
        lane = next(
            (n for n, ends in enumerate(lanes) if not ends or (nests and end <= ends[-1])), len(lanes)
        )
        if lane == len(lanes):
            lanes.append([])
        lanes[lane].append(end)
        tid = self.numbers.setdefault((track, lane), len(self.numbers) + 1)
        return {
            "ph": "X",
            "name": name,
            "pid": self.pid,
            "tid": tid,
            "ts": start,
            "dur": end - start,
            "args": args,
        }

    def names(self, host: str) -> Iterator[Event]:
        process = {"ph": "M", "pid": self.pid, "tid": 0}
        yield process | {"name": "process_name", "args": {"name": f"rank {self.rank} ({host})"}}
        yield process | {"name": "process_sort_index", "args": {"sort_index": self.rank}}
        for (track, lane), tid in self.numbers.items():
            name = f"{track} ({lane + 1})" if lane else track
            yield process | {"name": "thread_name", "tid": tid, "args": {"name": name}}


def write_trace(run: Run, file: IO[str]) -> bool:
    """Returns whether the whole run fitted."""
    trace = _Trace(run)
    file.write('{"displayTimeUnit":"ms","traceEvents":[')
    for position, event in enumerate(trace.events()):
        file.write((",\n" if position else "\n") + _encode(event))
    file.write(
        f'\n],"otherData":{_encode({"unix_time_at_zero": trace.zero, "complete": trace.complete})}}}\n'
    )
    return trace.complete


class _Trace:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.complete = True
        moments = [time for attempt in run.attempts for time in _earliest(attempt)]
        self.zero = min(moments + [event.first_time for _, event in run.launcher_events], default=0.0)
        self.series = sum(len(w.table.ranks) for attempt in run.attempts for w in attempt.wrappers.values())
        self.span_files = sum(len(attempt.spans) for attempt in run.attempts)

    def events(self) -> Iterator[Event]:
        hosts = {
            rank: start["host"] for attempt in self.run.attempts for rank, start in attempt.starts.items()
        }
        for rank, host in sorted(hosts.items()):
            tracks = Tracks(rank)
            for attempt in self.run.attempts:
                if rank in attempt.starts:
                    shift = attempt.starts[rank]["clock_offset"] - self.zero
                    for wrapper in attempt.wrappers.values():
                        yield from self._steps(wrapper, tracks, shift, several=len(attempt.wrappers) > 1)
                    yield from self._spans(attempt, tracks, shift)
            yield from tracks.names(host)
        said = [event for attempt in self.run.attempts for event in attempt.events.values()]
        for event in said + [event for _, event in self.run.launcher_events]:
            pid, moment = (
                Tracks(min(event.said_by, default=0)).pid,
                round((event.first_time - self.zero) * 1e6),
            )
            instant = {"ph": "i", "s": "g", "pid": pid, "tid": 0, "ts": moment}
            yield instant | {"name": event.level, "args": {"message": event.message}}

    def _ends(self, count: int, most: int) -> list[int]:
        """All of `count` positions, or a quarter of `most` from the start and the rest from the end."""
        if count <= most:
            return list(range(count))
        self.complete = False
        return list(chain(range(most // 4), range(count - most + most // 4, count)))

    def _steps(self, wrapper: Wrapper, tracks: Tracks, shift: float, several: bool) -> Iterator[Event]:
        table = wrapper.table
        column = int(np.searchsorted(table.ranks, tracks.rank))
        if column == len(table.ranks) or table.ranks[column] != tracks.rank:
            return
        buckets = max((len(plan["buckets"]) for plan in wrapper.plans.values()), default=0)
        buckets = math.ceil(buckets * np.mean(table["has_buckets"][:, 0] == 1))
        rows = self._ends(len(table), max(MAX_STEP_EVENTS // self.series // (5 + buckets), 2))
        steps = [
            dict(zip(lines.COLUMNS, row, strict=True)) for row in table.values[:, rows, column].T.tolist()
        ]
        steps = [step for step in steps if not math.isnan(step["end"])]
        prefix = f"wrapper {wrapper.number} " if several else ""
        for step, line in zip(
            steps, self.run.lines_at(tracks.rank, [s["offset"] for s in steps]), strict=True
        ):
            step["step"] += table.first_step
            yield from _step(step, lines.bucket_timings(line), tracks, prefix, (step["time"] + shift) * 1e6)

    def _spans(self, attempt: Attempt, tracks: Tracks, shift: float) -> Iterator[Event]:
        if tracks.rank not in attempt.spans:
            return
        offsets = attempt.spans[tracks.rank][1::2]
        chosen = [offsets[n] for n in self._ends(len(offsets), max(MAX_SPANS // self.span_files, 8))]
        spans = [lines.parse(line) for line in self.run.lines_at(tracks.rank, chosen)]
        for span in sorted(spans, key=lambda span: (span["time"], -span["duration_ms"])):
            start, arg = (span["time"] + shift) * 1e6, span.get("arg")
            args = {} if arg is None else {"arg": arg if isinstance(arg, int | str) else str(arg)}
            track = f"spans: {span.get('thread', '')}"
            yield tracks.slice(
                track, span["name"], start, start + span["duration_ms"] * 1e3, nests=True, **args
            )


def _step(step: Record, buckets: list[Record], tracks: Tracks, prefix: str, origin: float) -> Iterator[Event]:
    def between(track: str, name: str, start_ms: float, end_ms: float, **args: Any) -> Event:
        start, end = origin + start_ms * 1e3, origin + end_ms * 1e3
        return tracks.slice(prefix + track, name, start, end, nests=False, step=int(step["step"]), **args)

    # Rounding may make a step end a microsecond after the next begins, which would cost it its track.
    end = step["end"] - 0.003
    done = min(step["backward_end"], end)
    parts = {name: step[name] for name in ("input_ms", "optimizer_ms", "no_grad_ms")}
    yield between(
        "phases", "before forward", 0, step["forward_start"], **parts, gather_ms=step["gather_before"]
    )
    waits = {"wait_ms": step["forward_wait"], "gather_ms": step["gather_forward"]}
    yield between("phases", "forward", step["forward_start"], step["forward_end"], **waits)
    yield between("phases", "backward", step["backward_start"], done, contention_ms=step["contention_ms"])
    yield between("phases", "wait", done, end)
    yield between("steps", f"step {step['step']:.0f}", 0, end, wait_after_backward_ms=step["exposed_ms"])
    for b in sorted(buckets, key=lambda b: b["started"]):
        args = {"bytes": b["bytes"], "last": b["last"], "queued_ms": round(b["started"] - b["ready"], 3)}
        yield between("buckets", f"bucket {b['index']}", b["started"], b["finished"], **args)


def _earliest(attempt: Attempt) -> Iterator[float]:
    for table in attempt.tables:
        yield float(np.nanmin(attempt.origins(table)))
    for rank, spans in attempt.spans.items():
        yield min(spans[::2]) + attempt.starts[rank]["clock_offset"]
    for event in attempt.events.values():
        yield event.first_time
