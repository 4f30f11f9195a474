"""What one step shows, and the profile that several steps add up to. Times are ms."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from gradhooks.planning.compaction import Guess
from gradhooks.strategies import ParameterInfo
from gradhooks.telemetry.records import ParameterTiming, StepRecord


@dataclass(frozen=True)
class Sample:
    """A step with bucket timings. The fields after `record` are filled only in profiled steps."""

    record: StepRecord
    ready: Mapping[str, float] = field(default_factory=dict)  # each gradient, after backward began
    dense_ready: Mapping[str, float] = field(default_factory=dict)  # a tied embedding's dense part
    row_bytes: Mapping[str, int] = field(default_factory=dict)  # an embedding's rows, if few enough to send
    walk_ms: float = 0.0  # that the host took to find the embeddings in the graph
    latency_ms: float = 0.0  # of an all-reduce of next to nothing
    host_ms: float = 0.0  # the CPU time of that
    largest: Mapping[str, float] = field(default_factory=dict)  # in some steps, each gradient's magnitude
    is_accumulated: bool = False  # a backward under no_sync has added to its gradients

    @property
    def step_ms(self) -> float:
        return self.record["end"]

    @property
    def before_backward_ms(self) -> float:
        return self.record["backward_start"]

    @property
    def compute_ms(self) -> float:
        return self.record["backward_end"] - self.record["backward_start"]

    @property
    def busy_ms(self) -> float:
        """How long at least one bucket was on the link."""
        busy = until = 0.0
        for started, finished in sorted(
            (each["started"], each["finished"]) for each in self.record["buckets"]
        ):
            busy += max(0.0, finished - max(started, until))
            until = max(until, finished)
        return busy


def typical(samples: Iterable[Sample], measure: Callable[[Sample], float]) -> float:
    return median(map(measure, samples))


def medians(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """For each name, over the tables that have it."""
    values: dict[str, list[float]] = {}
    for table in tables:
        for name, value in table.items():
            values.setdefault(name, []).append(value)
    return {name: round(median(each), 3) for name, each in values.items()}


def profile(
    samples: Sequence[Sample], parameters: Sequence[ParameterInfo], tables: Collection[str], guessed: Guess
) -> list[ParameterTiming]:
    """In order of readiness. `tables` are the large embeddings."""
    ready, dense_ready = medians(s.ready for s in samples), medians(s.dense_ready for s in samples)
    row_bytes = medians(sample.row_bytes for sample in samples)
    timings = []
    for parameter in sorted(parameters, key=lambda parameter: ready.get(parameter.name, 0.0)):
        name = parameter.name
        timing: ParameterTiming = {
            "name": name,
            "bytes": parameter.nbytes,
            "dtype": parameter.dtype,
            "ready": ready.get(name),
            "dense_ready": dense_ready.get(name),
            "row_bytes": round(row_bytes[name]) if name in row_bytes else None,
        }
        if name in tables:
            timing["embedding"] = "tied" if name in dense_ready else "plain"
        if name in guessed.names:
            timing["fits"] = guessed.dtype
        timings.append(timing)
    return timings
