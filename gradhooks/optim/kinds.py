"""Which optimizers give the same weights when each rank steps only a share."""

import re
from enum import Enum, auto

import torch

from gradhooks.config import OptimizerConfig
from gradhooks.errors import UnsupportedError


class Grain(Enum):
    """The smallest thing that an optimizer updates without looking at any other."""

    ELEMENT = auto()
    TENSOR = auto()


_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD SparseAdam"
_KNOWN = {
    **{("torch", name): Grain.ELEMENT for name in _ELEMENTWISE.split()},
    ("torch", "Adafactor"): Grain.TENSOR,
    ("torch", "Muon"): Grain.TENSOR,
    ("transformers", "Adafactor"): Grain.TENSOR,
}
# By patterns of class names, so that every library's version is meant.
_NEVER = {
    r"LBFGS|Prodigy|DAdapt|^L?DoW?G$|Mechanic": "works out its step from all parameters together",
    r"(?i:lamb)(?!da)|Adan$|Ranger21|Ranger2020|SAM$": "takes a norm over all parameters together",
    r"ScheduleFree": "rewrites the weights from its state outside step()",
    r"ZeroRedundancyOptimizer": "shards its state itself",
}


def grain_of(optimizer: torch.optim.Optimizer, config: OptimizerConfig) -> Grain:
    """Raises `UnsupportedError` unless it is known to be safe, or the config vouches for it."""
    kind, setting = type(optimizer), "optimizer.shard" if config.shard else "optimizer.master_weights"
    refusal = f"{setting} cannot be used with {kind.__name__}"
    for pattern, reason in _NEVER.items():
        if any(re.search(pattern, base.__name__) for base in kind.__mro__):
            raise UnsupportedError(f"{refusal}, which {reason}.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UnsupportedError(f"{refusal} and differentiable=True, since a share's step has no history.")
    for grain, trusted in ((Grain.ELEMENT, config.trust_elementwise), (Grain.TENSOR, config.trust)):
        if any(_is_named(kind, name) for name in trusted):
            return grain
    if known := _known_grain(kind):
        return known
    raise UnsupportedError(
        f"{refusal}, which is not known to update each tensor from that tensor's gradient and state alone. "
        f'If it does, set optimizer.trust = ["{kind.__name__}"]. If it does so for each value, as Adam does, '
        f"set optimizer.trust_elementwise, which lets large tensors be split."
    )


def _is_named(kind: type, name: str) -> bool:
    """A package may come before the class's name, and need not be the module that defines it."""
    package, _, own = name.rpartition(".")
    return own == kind.__name__ and (not package or f"{kind.__module__}.".startswith(f"{package}."))


def _known_grain(kind: type) -> Grain | None:
    """A subclass counts if it changes only how the optimizer is made."""
    for base in kind.__mro__:
        if grain := _KNOWN.get((base.__module__.partition(".")[0], base.__name__)):
            return grain
        for name, member in vars(base).items():
            inherited = getattr(super(base, kind), name, None)
            # torch puts its hooks around an inherited step in whichever class is made first.
            if callable(member) and name != "__init__" and _body(member) is not _body(inherited):
                return None
    return None


def _body(method: object) -> object:
    while hasattr(method, "__wrapped__") and getattr(method, "hooked", False):
        method = method.__wrapped__
    return method
