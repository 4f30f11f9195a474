"""Which optimizers give the same weights when each rank steps only a share."""

import re
from enum import Enum, auto
from functools import cache

import torch

from gradhooks.config import OptimizerConfig
from gradhooks.errors import UnsupportedError


class Divisibility(Enum):
    """The smallest thing that an optimizer updates without looking at any other."""

    ELEMENT = auto()
    TENSOR = auto()


_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD SparseAdam"
_KNOWN = {
    **{("torch", name): Divisibility.ELEMENT for name in _ELEMENTWISE.split()},
    ("torch", "Adafactor"): Divisibility.TENSOR,
    ("torch", "Muon"): Divisibility.TENSOR,
    ("transformers", "Adafactor"): Divisibility.TENSOR,
}
# By patterns of class names, so that every library's version is meant.
_NEVER = {
    r"LBFGS|Prodigy|DAdapt|^L?DoW?G$|Mechanic": "works out its step from all parameters together",
    r"(?i:lamb)(?!da)|Adan$|Ranger21|Ranger2020|SAM$": "takes a norm over all parameters together",
    r"ScheduleFree": "rewrites the weights from its state outside step()",
    r"ZeroRedundancyOptimizer": "shards its state itself",
}


def divisibility_of(optimizer: torch.optim.Optimizer, config: OptimizerConfig) -> Divisibility:
    """Raises `UnsupportedError` unless it is known to be safe, or the config vouches for it."""
    kind: type = type(optimizer)
    setting = "optimizer.shard" if config.shard else "optimizer.master_weights"
    refusal = f"{setting} cannot be used with {kind.__name__}"
    if reason := _why_never(kind):
        raise UnsupportedError(f"{refusal}, which {reason}.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UnsupportedError(f"{refusal} and differentiable=True, since a share's step has no history.")
    for divisibility, trusted in (
        (Divisibility.ELEMENT, config.trust_elementwise),
        (Divisibility.TENSOR, config.trust),
    ):
        if any(_is_named(kind, name) for name in trusted):
            return divisibility
    if known := _known_grain(kind):
        return known
    raise UnsupportedError(
        f"{refusal}, which is not known to update each tensor from that tensor's gradient and state alone. "
        f'If it does, set optimizer.trust = ["{kind.__name__}"]. If it does so for each value, as Adam does, '
        f"set optimizer.trust_elementwise, which lets large tensors be split."
    )


def is_torchs(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step is a known one. Those leave `.grad` alone, or use it only as scratch memory."""
    kind: type = type(optimizer)
    return _known_grain(kind) is not None


def may_write_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """False only for the common ones that are known not to. A fused CUDA kernel declares that it may."""
    is_common = is_torchs(optimizer) and isinstance(optimizer, torch.optim.Adam | torch.optim.SGD)
    return not is_common or any(
        group.get("nesterov") or (group.get("fused") and not all(p.is_cpu for p in group["params"]))
        for group in optimizer.param_groups
    )


def wraps_another(optimizer: torch.optim.Optimizer) -> bool:
    """Such an optimizer is not sharded itself. It sees whole tensors, and the ones inside it are sharded."""
    kind: type = type(optimizer)
    if is_torchs(optimizer) or _why_never(kind):
        return False
    for attribute in vars(optimizer).values():
        items = attribute.values() if type(attribute) is dict else attribute
        for item in items if type(attribute) in (dict, list, tuple) else [attribute]:
            if isinstance(item, torch.optim.Optimizer) and item is not optimizer:
                return True
    return False


@cache
def _why_never(kind: type) -> str | None:
    names = [base.__name__ for base in kind.__mro__]
    return next((why for pattern, why in _NEVER.items() if any(re.search(pattern, n) for n in names)), None)


def _is_named(kind: type, name: str) -> bool:
    """A package may come before the class's name, and need not be the module that defines it."""
    package, _, own = name.rpartition(".")
    return own == kind.__name__ and (not package or f"{kind.__module__}.".startswith(f"{package}."))


@cache
def _known_grain(kind: type) -> Divisibility | None:
    """A subclass counts if it changes only how the optimizer is made."""
    for base in kind.__mro__:
        if divisibility := _KNOWN.get((base.__module__.partition(".")[0], base.__name__)):
            return divisibility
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
