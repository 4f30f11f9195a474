"""Find the GradScaler that the loop uses. It skips a step whose gradients overflowed, so those do no harm."""

import weakref
from functools import cache, wraps
from typing import Any

import torch

from gradhooks._torch.capture import never_compiled
from gradhooks.comm.stream import Clock, Readback

_LEAST_SCALE = 2.0**-10  # a loss that is scaled down this far does not overflow because of its scale
_watches: "weakref.WeakSet[ScalerWatch]" = weakref.WeakSet()


class ScalerWatch:
    """Knows the last scaler that has scaled a loss since it was made."""

    def __init__(self) -> None:
        self.scaler: weakref.ref[torch.amp.GradScaler] | None = None
        self._scale, self._reading = 1.0, list[Readback]()
        _watches.add(self)
        _notice_scalers()

    def explains_overflow(self, device: torch.device, clock: Clock) -> bool:
        """Under CUDA this goes by the scale at an earlier call."""
        scaler = self.scaler() if self.scaler else None
        if scaler is None:
            return False
        self._reading.append(Readback(scaler.scale(torch.ones((), device=device)), clock))
        while self._reading and (scale := self._reading[0].value()) is not None:
            self._scale = scale
            del self._reading[0]
        return self._scale >= _LEAST_SCALE


@cache
def _notice_scalers() -> None:
    """A scaler has no hooks, and leaves no mark on a loss or a gradient, so its `scale` is wrapped."""
    original = torch.amp.GradScaler.scale

    @wraps(original)
    def scale(self: torch.amp.GradScaler, outputs: Any) -> Any:
        if self.is_enabled():
            _note(self)
        return original(self, outputs)

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign]


@never_compiled
def _note(scaler: torch.amp.GradScaler) -> None:
    for watch in _watches:
        watch.scaler = weakref.ref(scaler)
