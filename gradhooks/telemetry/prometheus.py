"""Serves each wrapper's figures to Prometheus. They are worked out when scraped, so a step pays nothing."""

import logging
import os
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gradhooks.telemetry.stats import WINDOW, Stats

log = logging.getLogger("gradhooks")

_LABELS = ["rank", "model"]
_MEDIAN = f"median of the last {WINDOW} steps"
_MEAN = f"mean of the last {WINDOW} steps"
_GAUGES = [  # metric, key of `Stats.figures`, factor, help
    ("mean_step_seconds", "mean_step_ms", 1e-3, f"Step time, {_MEAN}"),
    ("p99_step_seconds", "p99_step_ms", 1e-3, f"Step time, 99th percentile of the last {WINDOW} steps"),
    ("input_seconds", "input_ms", 1e-3, f"Time between steps outside the optimizer, {_MEAN}"),
    ("optimizer_seconds", "optimizer_ms", 1e-3, f"The optimizer's step, {_MEAN}"),
    ("collective_seconds", "collective_ms", 1e-3, f"The script's own collectives, {_MEAN}"),
    ("gather_seconds", "gather_ms", 1e-3, f"Waiting for a sharded optimizer's weights, {_MEAN}"),
    ("step_seconds", "step_ms", 1e-3, f"Step time, {_MEDIAN}"),
    ("before_forward_seconds", "before_forward_ms", 1e-3, f"Optimizer and data loading, {_MEDIAN}"),
    ("forward_seconds", "forward_ms", 1e-3, f"Forward and loss, {_MEDIAN}"),
    ("backward_seconds", "backward_ms", 1e-3, f"Backward without its wait, {_MEDIAN}"),
    ("exposed_seconds", "exposed_ms", 1e-3, f"Communication that backward did not hide, {_MEDIAN}"),
    ("exposed_ratio", "exposed_share", 1, "Exposed time over step time"),
    ("grad_norm", "grad_norm", 1, "The mean gradient's norm, as last sampled"),
    ("own_grad_norm", "own_grad_norm", 1, "The norm of this rank's gradient before the sum over ranks"),
    ("memory_bytes", "memory_bytes", 1, "Peak memory of the device that trains"),
    ("buckets", "buckets", 1, "Buckets in the last step that timed them"),
    ("step_bytes", "bytes", 1, "Gradient bytes in the last step, before any codec"),
]
_COUNTERS = [  # metric, attribute of `Stats`, factor, help
    ("steps", "steps", 1, "Optimizer steps"),
    ("elapsed_seconds", "total_step_ms", 1e-3, "Time in all steps"),
    ("lost_seconds", "total_exposed_ms", 1e-3, "Exposed time in all steps"),
    ("input_wait_seconds", "total_input_ms", 1e-3, "Time between all steps, outside the optimizer"),
    ("nonfinite_steps", "nonfinite", 1, "Steps in which some rank's gradient was not finite"),
    ("overflow_steps", "overflows", 1, "Steps that a GradScaler skipped"),
]


class _Wrappers(Collector):
    def __init__(self) -> None:
        self.ranks: WeakKeyDictionary[Stats, int] = WeakKeyDictionary()

    def collect(self) -> Iterator[Metric]:
        live = [
            ([str(rank), str(s.model)], s, s.figures()) for s, rank in self.ranks.copy().items() if s.steps
        ]
        for name, key, factor, text in _GAUGES:
            gauge = GaugeMetricFamily(f"gradhooks_{name}", text, labels=_LABELS)
            for labels, _, figures in live:
                gauge.add_metric(labels, figures[key] * factor)
            yield gauge
        for name, attribute, factor, text in _COUNTERS:
            counter = CounterMetricFamily(f"gradhooks_{name}", text, labels=_LABELS)
            for labels, stats, _ in live:
                counter.add_metric(labels, getattr(stats, attribute) * factor)
            yield counter


_servers: dict[tuple[str, int], _Wrappers] = {}


def serve(stats: Stats, rank: int, host: str, base_port: int) -> None:
    """Add a wrapper to this process's server. A port that cannot be had is a warning, and no more."""
    local_rank = os.environ.get("LOCAL_RANK", "")
    port = base_port + (int(local_rank) if local_rank.isdecimal() else 0)
    if (host, port) not in _servers:
        registry = CollectorRegistry()
        registry.register(_servers.setdefault((host, port), _Wrappers()))
        try:
            start_http_server(port, addr=host, registry=registry)
        except (OSError, OverflowError, UnicodeError) as error:
            log.warning("gradhooks: cannot serve Prometheus metrics on %s:%d: %s", host, port, error)
    _servers[host, port].ranks[stats] = rank
