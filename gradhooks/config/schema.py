"""Every config key, declared once. Sizes are bytes and durations are seconds.

To add a key, add a field at the end of its dataclass, and a row to docs/config.md. To add a section, add a
dataclass, and a field for it at the end of `Config`. Reading, merging, writing and advice all go by `KEYS`
and `SECTIONS`, which are gathered from the fields.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated, Any, get_args

from gradhooks.config import plugins, values


@dataclass(frozen=True)
class Key:
    """Marks a field as a key."""

    read: Callable[[Any], Any]
    """Turns what a user wrote into the value, or raises `ValueError`. It holds the key's limits."""
    used_by: tuple[str, ...] | None = None
    """The built-in strategies or codecs that use it, and "plan" if a pinned plan does. None: all."""
    known_as: str | None = None
    """Another library's word for it, which an error's advice recognises."""
    input_file: bool = False
    """It names a file that must exist, relative to its config. Each rank may keep it anywhere."""


@dataclass(frozen=True)
class Section:
    """Marks a field of `Config` as a table of keys."""

    short_for: str | None = None
    """The key that a plain value in the table's place sets, as in `codec = "int8"`."""
    known_as: str | None = None
    per_rank: bool = False
    """Ranks may differ in it."""


@dataclass(frozen=True)
class StrategyConfig:
    """How gradients are packed into buckets."""

    name: Annotated[str, Key(partial(plugins.canonical, "strategy"), known_as="type")] = "auto"
    """auto, size, per_parameter, single, layer, groups, an entry point's name, or `module:Class`."""

    bucket_size: Annotated[int, Key(values.size, used_by=("auto", "size"), known_as="bucket_cap_mb")] = (
        25 << 20
    )
    """Where `size` closes a bucket, and where `auto` does until it has measured."""

    depth: Annotated[int, Key(values.integer(0, 100), used_by=("layer",))] = 0
    """How many leading parts of a name make a layer. 0 is the parameter's own module."""

    groups: Annotated[tuple[tuple[str, ...], ...], Key(values.groups, used_by=("groups",))] = ()
    """The name patterns of each bucket. The first match wins; the rest share a bucket."""

    split_embeddings: Annotated[bool, Key(values.boolean, used_by=("auto",))] = True
    """Send only the touched rows of a large embedding's lookup gradient."""

    plan: Annotated[str | None, Key(values.optional(values.path), input_file=True)] = None
    """A saved plan to pin. It overrides the keys above."""

    options: Annotated[dict[str, Any], Key(values.options, used_by=())] = field(default_factory=dict)
    """Free-form settings for a plugin."""

    early_products: Annotated[bool, Key(values.boolean, used_by=("auto", "plan"))] = True
    """On CPU, compute a split, tied embedding's dense gradient first and straight into its bucket."""

    compact: Annotated[bool, Key(values.boolean, used_by=("auto", "plan"))] = True
    """Send gradients that are exactly 16-bit values in 16 bits, where that is faster. Nothing is lost."""


@dataclass(frozen=True)
class CodecConfig:
    """Lossy compression of gradients on the wire."""

    name: Annotated[str, Key(partial(plugins.canonical, "codec"), known_as="type")] = "none"
    """none, bf16, fp16, int8, powersgd, an entry point's name, or `module:Class`."""

    block_size: Annotated[int, Key(values.integer(8, 65536), used_by=("int8",))] = 256
    """How many values share one scale."""

    rank: Annotated[int, Key(values.integer(1, 1024), used_by=("powersgd",))] = 4
    """The rank of the approximation."""

    options: Annotated[dict[str, Any], Key(values.options, used_by=())] = field(default_factory=dict)
    """Free-form settings for a plugin."""


@dataclass(frozen=True)
class TelemetryConfig:
    """What is recorded about each step."""

    enabled: Annotated[bool, Key(values.boolean)] = True
    """Record each step's timings."""

    dir: Annotated[str | None, Key(values.optional(values.path))] = None
    """The run folder. Unset: kept in memory only, unless a launcher names a folder."""

    prometheus_port: Annotated[int | None, Key(values.optional(values.integer(1, 65535)))] = None
    """Serve metrics on this port plus the local rank. Unset: off."""

    prometheus_host: Annotated[str, Key(values.address)] = "127.0.0.1"
    """The address to serve them on."""

    loggers: Annotated[bool, Key(values.boolean)] = True
    """Under Trainer and Lightning, also send the figures to the job's own loggers."""


@dataclass(frozen=True)
class FindingsConfig:
    """Which mistakes are looked for. None of them raises an error."""

    same_data: Annotated[bool, Key(values.boolean)] = True
    """Data-parallel ranks train on the same samples."""

    repeated_epoch: Annotated[bool, Key(values.boolean)] = True
    """A shuffling sampler gives the same order in each epoch."""

    unneeded_sync: Annotated[bool, Key(values.boolean)] = True
    """Gradients accumulate without `no_sync`."""

    spike: Annotated[bool, Key(values.boolean)] = True
    """A gradient's norm jumps far above its recent range."""

    memory_growth: Annotated[bool, Key(values.boolean)] = True
    """A rank's memory grows with every step."""


@dataclass(frozen=True)
class WatchdogConfig:
    """What counts as a fault. A duration may be `never`, which is infinity."""

    warn_after: Annotated[float, Key(values.duration)] = 60.0
    """Say which rank is missing after this long."""

    abort_after: Annotated[float, Key(values.duration, known_as="timeout")] = 600.0
    """End the job after this long."""

    check_weights_every: Annotated[int, Key(values.integer(0, 10**9, off=0))] = 100
    """Compare a checksum of the replicas' weights every this many steps. 0: never."""

    on_nonfinite: Annotated[str, Key(values.choice("warn", "error", "ignore"))] = "warn"
    """What a NaN or an infinity in a rank's own gradient leads to, unless a GradScaler skips the step."""


@dataclass(frozen=True)
class OptimizerConfig:
    """How the script's own optimizers keep and step this wrapper's parameters."""

    shard: Annotated[bool, Key(values.boolean, known_as="zero")] = False
    """Each rank keeps and steps only its share of the state."""

    overlap: Annotated[bool, Key(values.boolean)] = False
    """With `shard`: gather the new weights during the next forward."""

    reduce_scatter: Annotated[bool, Key(values.boolean)] = True
    """With `shard`: each rank keeps only its share of the mean gradient, until the script reads the rest."""

    master_weights: Annotated[bool, Key(values.boolean)] = False
    """Step 16-bit parameters in float32."""

    trust: Annotated[tuple[str, ...], Key(values.class_names)] = ()
    """Optimizer classes that update each tensor from its own gradient and state alone."""

    trust_elementwise: Annotated[tuple[str, ...], Key(values.class_names)] = ()
    """Those that do so for each value, so that a tensor may be split."""


@dataclass(frozen=True)
class Config:
    """The whole configuration of one `DataParallel`."""

    transport: Annotated[str, Key(values.choice("auto", "collective", "shared_memory"))] = "auto"
    """auto, collective (torch.distributed) or shared_memory (CPU ranks of one host)."""

    overlap: Annotated[bool, Key(values.boolean)] = True
    """False: reduce after backward."""

    strategy: Annotated[StrategyConfig, Section(short_for="name")] = field(default_factory=StrategyConfig)
    codec: Annotated[CodecConfig, Section(short_for="name", known_as="compression")] = field(
        default_factory=CodecConfig
    )
    telemetry: Annotated[TelemetryConfig, Section(short_for="enabled", per_rank=True)] = field(
        default_factory=TelemetryConfig
    )
    watchdog: Annotated[WatchdogConfig, Section()] = field(default_factory=WatchdogConfig)

    reduce_dtype: Annotated[str | None, Key(values.optional(values.reduce_dtype))] = None
    """float32: 16-bit parameters get float32 gradients. Unset: the gradient's own dtype."""

    optimizer: Annotated[OptimizerConfig, Section()] = field(default_factory=OptimizerConfig)
    findings: Annotated[FindingsConfig, Section()] = field(default_factory=FindingsConfig)


def _declared(table: type, prefix: str = "") -> Iterator[tuple[str, Key | Section]]:
    for member in fields(table):
        kind, mark = get_args(member.type)
        yield prefix + member.name, mark
        if isinstance(mark, Section):
            yield from _declared(kind, f"{member.name}.")


KEYS = {name: mark for name, mark in _declared(Config) if isinstance(mark, Key)}
"""By dotted name, such as `strategy.depth`."""
SECTIONS = {name: mark for name, mark in _declared(Config) if isinstance(mark, Section)}
