"""What to measure, as plain data that the command hands to its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gradhooks.config import values
from gradhooks.errors import ConfigError

# Timed steps for each contender, chosen so that a workload takes about a minute on two cores.
DEFAULT_STEPS = {
    "transformer": 15,
    "gpt2": 15,
    "resnet18": 15,
    "tensors": 60,
    "distilgpt2": 9,
    "hooks-1k": 60,
    "hooks-10k": 15,
}
DEFAULT_WORKLOADS = ("transformer", "resnet18", "tensors")
HOOK_WORKLOADS = ("hooks-1k", "hooks-10k")
HOST_TIME_WORKLOADS = ("gpt2", "resnet18", "tensors")
HOST_TIME_CONTENDERS = ("floor", "ddp-25", "gradhooks")
HOST_TIME_STEPS = 300
CLUSTER_MODELS = ("gpt2", "llama-1b", "vit-l")
CLUSTER_CONTENDERS = ("floor", "ddp", "ddp-25", "ddp-100", "gradhooks")
CLUSTER_STEPS = 5
LENGTHS = ("packed", "padded")
LENGTHS_CONTENDERS = ("ddp", "ddp-grouped", "gradhooks")
LENGTHS_STEPS = 25
GLOBAL_BATCH = 64  # sequences, with --lengths
DEFAULT_BUCKETS_MIB = (1, 4, 25)
OPTIMIZERS = ("sgd", "adamw")
ADAMW_CONTENDERS = ("floor", "ddp-25", "zero", "fsdp2", "gradhooks", "shard", "shard-overlap")
_SHARDED = {"shard": {"shard": True}, "shard-overlap": {"shard": True, "overlap": True}}


@dataclass(frozen=True)
class Contender:
    """One way to run the step."""

    name: str
    kind: str
    """floor, ddp, zero, fsdp2 or gradhooks."""
    bucket_mib: int | None = None
    """For ddp and zero: this bucket size, with `gradient_as_bucket_view`. Unset: all of DDP's defaults."""
    lossy: bool = False
    """For ddp: with its fp16 hook. For gradhooks: the config has a codec."""
    config: dict[str, Any] = field(default_factory=dict)
    in_bfloat16: bool = False
    """For fsdp2 and gradhooks: bfloat16 weights with float32 masters, and gradients reduced in float32."""
    is_watched: bool = False
    """For ddp and fsdp2: under `gradhooks.watch()`. That concerns a whole process, so it needs --cluster."""
    groups_by_length: bool = False
    """For ddp, with --lengths: its batches hold sequences of similar length."""

    @property
    def warm_up(self) -> int:
        """DDP rebuilds its buckets in its second step. `auto` settles within twenty."""
        return 22 if self.kind == "gradhooks" or self.is_watched else 3


@dataclass(frozen=True)
class Job:
    """One fresh process on each rank: it times all its contenders, or weighs its only one."""

    measure: str
    """time, host_time, memory, cluster or lengths."""
    workload: str
    contenders: list[Contender]
    steps: int
    device: str
    compile: bool
    run_folder: str | None = None
    """Where the contender named "gradhooks" keeps its telemetry."""
    batch: int | None = None
    optimizer: str = "sgd"
    autocast: str | None = None
    """The dtype in which forward runs."""
    on_link: bool = False
    lengths: str | None = None
    """packed or padded."""

    @property
    def updates_first(self) -> bool:
        """Whether a timed step begins with the update, so that no gather can hide between two of them."""
        overlaps = (contender.config.get("optimizer", {}).get("overlap") for contender in self.contenders)
        return self.optimizer == "adamw" or any(overlaps)


def ours(name: str, config: dict[str, Any]) -> Contender:
    if "dir" in config.get("telemetry", {}):  # --out alone decides that
        config = config | {"telemetry": config["telemetry"] | {"dir": None}}
    return Contender(
        name, "gradhooks", lossy=config.get("codec", {}).get("name", "none") != "none", config=config
    )


def choose_contenders(names: list[str], config: dict[str, Any]) -> list[Contender]:
    """The contenders with these names. With no names, all of them; a codec brings in DDP's fp16 hook."""
    if not names:
        names = ["floor", "ddp", *(f"ddp-{size}" for size in DEFAULT_BUCKETS_MIB)]
        names += ["fp16-4", "fp16-25", "gradhooks"] if ours("", config).lossy else ["gradhooks"]
    return [_contender(name, config) for name in dict.fromkeys(names)]


def _contender(name: str, config: dict[str, Any]) -> Contender:
    if name in ("gradhooks", "ours"):
        return ours("gradhooks", config)
    if name in _SHARDED:
        return ours(name, config | {"optimizer": config.get("optimizer", {}) | _SHARDED[name]})
    if name in ("floor", "ddp", "fsdp2"):
        return Contender(name, name)
    if name in ("ddp-watched", "fsdp2-watched"):
        return Contender(name, name.removesuffix("-watched"), is_watched=True)
    if name == "ddp-grouped":
        return Contender(name, "ddp", groups_by_length=True)
    if name == "fsdp2-bf16":
        return Contender(name, "fsdp2", in_bfloat16=True)
    if name == "shard-bf16":
        keys = config.get("optimizer", {}) | _SHARDED["shard-overlap"] | {"master_weights": True}
        return replace(ours(name, config | {"optimizer": keys, "reduce_dtype": "float32"}), in_bfloat16=True)
    if name == "zero":
        return Contender(name, name, bucket_mib=25)
    family, _, size = name.partition("-")
    if family in ("ddp", "fp16") and size.isdecimal() and int(size) > 0:
        return Contender(name, "ddp", bucket_mib=int(size), lossy=family == "fp16")
    advice = values.suggest(
        name, ["floor", "ddp", "ddp-4", "fp16-4", "zero", "fsdp2", "gradhooks", *_SHARDED]
    )
    raise ConfigError(f'--contenders: there is no "{name}". {advice} The number is any bucket size in MiB.')


def one_of(option: str, name: str, known: Sequence[str]) -> str:
    """The name in lower case, if it is a known one."""
    if name.lower() not in known:
        raise ConfigError(f'{option}: there is no "{name}". {values.suggest(name, known)}')
    return name.lower()


def check_lengths(contenders: Sequence[Contender], ranks: int) -> None:
    if GLOBAL_BATCH % ranks:
        raise ConfigError(f"--lengths: DDP cannot divide a batch of {GLOBAL_BATCH} among {ranks} ranks.")
    if others := [each.name for each in contenders if each.kind not in ("ddp", "gradhooks")]:
        raise ConfigError(f"--lengths compares DDP with gradhooks, and cannot run {others[0]}.")


def choose_sequence_models(names: list[str], on_cluster: bool) -> list[str]:
    """The workloads of --lengths."""
    known = ("llama-1b", "gpt2") if on_cluster else ("tiny-lm",)
    return list(dict.fromkeys(one_of("--workloads", name, known) for name in names or known[:1]))


def choose_workloads(names: list[str], on_cluster: bool = False) -> list[str]:
    known, default = (CLUSTER_MODELS,) * 2 if on_cluster else (tuple(DEFAULT_STEPS), DEFAULT_WORKLOADS)
    return list(dict.fromkeys(one_of("--workloads", name, known) for name in names or default))
