"""Run folders from a small simulation of a job, whose truth the tests know."""

import json
from dataclasses import dataclass, field

import numpy as np

from gradhooks.config import load, to_dict
from gradhooks.telemetry import encoding, folder
from gradhooks.telemetry.sampling import Sampler

MIB = 1 << 20
EPOCH = 1_800_000_000.0


def transformer(blocks=12):
    """(name, bytes, share of backward at which it is ready), with a large tied embedding last."""
    layers = [
        (f"blocks.{blocks - 1 - n}.weight", 2 * MIB, 0.2 + 0.75 * (n + 1) / blocks) for n in range(blocks)
    ]
    return [("norm.weight", 4096, 0.2), *layers, ("embed.weight", 24 * MIB, 1.0)]


SMALL = [("a.weight", MIB, 0.3), ("b.weight", MIB, 0.6), ("c.bias", 1024, 1.0)]


@dataclass
class Job:
    """Each parameter is a bucket. The link takes them one at a time, once every rank has launched."""

    ranks: int = 3
    steps: int = 60
    parameters: list = field(default_factory=transformer)
    gbit: float = 2.0
    latency_ms: float = 0.4
    work_ms: tuple = (20.0, 120.0, 240.0)  # before forward, forward, backward
    noise_ms: float = 1.0
    delay: object = None  # (step, rank) -> ms added to each of the three phases
    fields: object = None  # (step, rank) -> more fields for that step's record
    broadcast: bool = False  # forward begins by waiting for all ranks
    sent: float = 1.0  # the share of bytes that goes on the wire
    config: dict = field(default_factory=lambda: {"strategy": {"name": "per_parameter"}})
    clock_offsets: dict = field(default_factory=dict)
    name: str = "Transformer"
    model: int = 0
    attempt: int = 0
    first_step: int | None = None
    start: object = None  # rank -> more fields for its start record
    start_seconds: float | None = None  # after `EPOCH`; by default 40 for each attempt
    tail_delay: object = None  # (step, rank) -> ms added to backward just before its last gradient

    @property
    def began(self):
        return EPOCH + (40 * self.attempt if self.start_seconds is None else self.start_seconds)

    def write(self, path):
        """Append this job's records to the run folder at `path`."""
        folder.claim(path)
        steps = list(self._simulate())
        self.lengths = np.array([step[-1] for step in steps])
        for rank in range(self.ranks):
            with open(folder.rank_file(path, rank), "a") as file:
                file.writelines(json.dumps(record) + "\n" for record in self._preamble(rank))
                sampler = Sampler(lambda record, file=file: file.write(encoding.step_line(record)))
                for number, step in enumerate(steps):
                    sampler.add(self._record(number, rank, *step))
                sampler.release()
        return path

    def _simulate(self):
        random = np.random.default_rng(self.ranks + self.steps)
        shares = np.array([share for _, _, share in self.parameters])
        per_byte = 2 * (self.ranks - 1) / self.ranks * 8 / (self.gbit * 0.95e6)
        now = self.began
        for step in range(self.steps):
            work = np.array(self.work_ms) + random.exponential(self.noise_ms, (self.ranks, 3))
            if self.delay:
                work += [self.delay(step, rank) for rank in range(self.ranks)]
            wait = work[:, 0].max() - work[:, 0] if self.broadcast else np.zeros(self.ranks)
            began = work[:, 0] + wait + work[:, 1]
            ready = began[:, None] + work[:, 2, None] * (
                shares if self.config.get("overlap", True) else shares**0
            )
            if self.tail_delay:
                tail = np.array([self.tail_delay(step, rank) for rank in range(self.ranks)])
                work[:, 2] += tail
                ready[:, -1] += tail
            finished, free = [], 0.0
            for (_, nbytes, _), launched in zip(self.parameters, ready.max(axis=0), strict=True):
                free = (
                    max(free, launched) + self.latency_ms * (self.ranks - 1) + nbytes * self.sent * per_byte
                )
                finished.append(float(free))
            end = max(free, (began + work[:, 2]).max()) + 0.5
            yield now, work, wait, ready, finished, end
            now += end / 1000

    def _record(self, step, rank, now, work, wait, ready, finished, end):
        before, forward, backward = work[rank].tolist()
        began = before + wait[rank] + forward
        buckets, launched, free = [], 0.0, 0.0
        for index, ((name, nbytes, _), at) in enumerate(
            zip(self.parameters, ready[rank].tolist(), strict=True)
        ):
            launched = max(launched, at)
            moments = dict(ready=at, launched=launched, started=max(launched, free), finished=finished[index])
            buckets.append(dict(index=index, bytes=nbytes, last=name, **moments))
            free = finished[index]
        record = dict(kind="step", model=self.model, step=step, plan=0, extra_bytes=0, end=end)
        record |= dict(
            time=now - self.clock_offsets.get(rank, 0), forward_start=before, forward_wait=wait[rank]
        )
        record |= dict(forward_end=began, backward_start=began, backward_end=began + backward)
        record |= dict(exposed_ms=end - began - backward, buckets=buckets)
        return record | (self.fields(step, rank) if self.fields else {})

    def _preamble(self, rank):
        offset, config = self.clock_offsets.get(rank, 0), to_dict(load(self.config))
        start = dict(run_id=f"run{self.attempt}", attempt=self.attempt, rank=rank, world=self.ranks, pid=1)
        start |= dict(host=f"node{rank}", clock_offset=offset, time=self.began - offset)
        yield dict(kind="start", **start) | (self.start(rank) if self.start else {})
        model = dict(model=self.model, name=self.name, device="cpu", transport="gloo", config=config)
        yield dict(kind="model", **model) | (
            {} if self.first_step is None else {"first_step": self.first_step}
        )
        buckets = [dict(bytes=nbytes, parameters=[name], split=None) for name, nbytes, _ in self.parameters]
        strategy = config["strategy"]["name"]
        yield dict(
            kind="plan", model=self.model, plan=0, step=0, strategy=strategy, reason="", buckets=buckets
        )
        backward = self.work_ms[2]
        timings = [
            dict(
                name=name,
                bytes=nbytes,
                dtype="float32",
                ready=share * backward,
                dense_ready=None,
                row_bytes=None,
            )
            | (dict(dense_ready=0.2 * backward, row_bytes=MIB // 2) if name == "embed.weight" else {})
            for name, nbytes, share in self.parameters
        ]
        yield dict(kind="profile", model=self.model, step=5, backward_ms=backward, parameters=timings)


def late(rank, phase, ms=30.0, every=1):
    """A `Job.delay` under which one rank loses time in phase 0, 1 or 2."""
    return lambda step, r: np.eye(3)[phase] * (ms if r == rank and step % every == 0 else 0)


def evaluating(job, ms, every=25, ranks=None, usual_ms=0.0, loader_ms=0.0):
    """Give `job` passes under no_grad: `usual_ms` in each step, and now and then `ms` more on these ranks."""

    def times(step, rank):
        evaluates = step % every == every - 1 and (ranks is None or rank in ranks)
        return usual_ms + ms * evaluates, loader_ms * evaluates

    job.delay = lambda *at: [sum(times(*at)), 0, 0]
    job.fields = lambda *at: {"no_grad_ms": times(*at)[0], "input_ms": job.work_ms[0] + times(*at)[1]}
    return job


def elastic(path, **changes):
    """An elastic job of 3 ranks whose rank 0 is killed after 12 steps, and has not written the last 3."""
    first = Job(3, 12, SMALL, gbit=25, start=lambda rank: dict(generation=1, host="a", pid=10 + rank))
    cut(first.write(path), 0, lines=4 + 9)
    stopped = first.lengths.sum() / 1000
    second = Job(2, 30, SMALL, gbit=25, start_seconds=stopped + 0.45, **changes)
    second.start = lambda rank: dict(run_id="second", generation=2, host="a", pid=11 + rank)
    left = [dict(rank=0, host="a", why="was killed by SIGKILL")]
    change = dict(kind="change", time=EPOCH + stopped, seconds=0.399, step=12, ranks=2, left=left, joined=[])
    (second.write(path) / folder.MEMBERSHIP).write_text(encoding.line(change))
    return first, second


def cut(path, rank, lines, extra=0):
    """Keep a rank's first lines, and so many bytes of the next."""
    kept = folder.rank_file(path, rank).read_bytes().splitlines(keepends=True)
    folder.rank_file(path, rank).write_bytes(b"".join(kept[:lines]) + kept[lines][:extra])


def event(seconds, message, level="error", **more):
    return dict(kind="event", time=EPOCH + seconds, level=level, message=message, ranks=[]) | more


def append(path, rank, *records):
    with open(folder.rank_file(path, rank), "a") as file:
        file.writelines(encoding.line(record) for record in records)
