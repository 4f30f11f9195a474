"""Every config key, with its default. Sizes are bytes and durations are seconds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StrategyConfig:
    """How gradients are packed into buckets."""

    name: str = "auto"
    """auto, size, per_parameter, single, layer, groups, an entry point's name, or `module:Class`."""
    bucket_size: int = 4 << 20
    """Where `size` closes a bucket, and where `auto` does until it has measured."""
    depth: int = 0
    """For `layer`: how many leading parts of a name make a layer. 0 is the parameter's own module."""
    groups: tuple[tuple[str, ...], ...] = ()
    """For `groups`: the name patterns of each bucket. The first match wins; the rest share a bucket."""
    split_embeddings: bool = True
    """For `auto`: send only the touched rows of a large embedding's lookup gradient."""
    plan: str | None = None
    """A saved plan to pin. It overrides the keys above."""
    options: dict[str, Any] = field(default_factory=dict)
    """Free-form settings for a plugin."""


@dataclass(frozen=True)
class CodecConfig:
    """Lossy compression of gradients on the wire."""

    name: str = "none"
    """none, bf16, fp16, int8, powersgd, an entry point's name, or `module:Class`."""
    block_size: int = 256
    """For `int8`: how many values share one scale."""
    rank: int = 4
    """For `powersgd`: the rank of the approximation."""
    options: dict[str, Any] = field(default_factory=dict)
    """Free-form settings for a plugin."""


@dataclass(frozen=True)
class TelemetryConfig:
    """What is recorded about each step. Ranks may differ in this section."""

    enabled: bool = True
    dir: str | None = None
    """The run folder. Unset: kept in memory only, unless a launcher names a folder."""
    prometheus_port: int | None = None
    """Serve metrics on this port plus the local rank. Unset: off."""
    prometheus_host: str = "127.0.0.1"


@dataclass(frozen=True)
class WatchdogConfig:
    """When waiting for a rank becomes a fault. A duration may be `never`, which is infinity."""

    warn_after: float = 60.0
    abort_after: float = 600.0
    check_weights_every: int = 100
    """Compare a checksum of the replicas' weights every this many steps. 0: never."""


@dataclass(frozen=True)
class Config:
    """The whole configuration of one `DataParallel`."""

    transport: str = "auto"
    """auto, collective (torch.distributed) or shared_memory (CPU ranks of one host)."""
    overlap: bool = True
    """False: reduce after backward."""
    strategy: StrategyConfig = field(default_factory=StrategyConfig)
    codec: CodecConfig = field(default_factory=CodecConfig)
    telemetry: TelemetryConfig = field(default_factory=TelemetryConfig)
    watchdog: WatchdogConfig = field(default_factory=WatchdogConfig)
