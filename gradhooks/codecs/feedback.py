"""Error feedback: what a codec failed to send, kept for each parameter and added to its next gradient."""

import threading
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch

from gradhooks.codecs.base import Codec, Payload
from gradhooks.comm.transport import Transport
from gradhooks.config import CodecConfig
from gradhooks.errors import ConfigError

Workspace = TypeVar("Workspace")


def real_views(payload: Payload) -> list[torch.Tensor]:
    return [torch.view_as_real(view) if view.is_complex() else view for view in payload.views]


def working_dtype(buffer: torch.Tensor) -> torch.dtype:
    """16-bit gradients are summed and remembered in float32."""
    return torch.promote_types(buffer.dtype, torch.float32)


class FeedbackCodec(Codec, Generic[Workspace]):
    """Keeps one flat residual for each bucket, and moves its parts when a new plan moves the parameters.

    A step with a non-finite value anywhere is one that GradScaler skips, and its finite values may be huge.
    So all residuals are dropped after such a step, not only those that are non-finite.
    """

    def __init__(self, config: CodecConfig) -> None:
        super().__init__(config)
        self._lock = threading.Lock()
        self._residuals: dict[str, torch.Tensor] = {}
        self._buckets: dict[tuple[str, ...], tuple[object, torch.Tensor, Workspace]] = {}
        self._seen_this_step: set[str] = set()
        self._finite_this_step: list[torch.Tensor] = []

    @abstractmethod
    def _prepare(self, payload: Payload, transport: Transport) -> tuple[torch.Tensor, Workspace]:
        """A flat residual of zeros, at least as long as the buffer, and whatever else the bucket keeps."""

    @abstractmethod
    def _exchange(self, buffer: torch.Tensor, workspace: Workspace, transport: Transport) -> torch.Tensor:
        """Reduce the buffer. Return a boolean scalar, the same on all ranks: whether all of it is finite."""

    def reduce(self, payload: Payload, transport: Transport) -> None:
        if transport.world == 1 or payload.buffer.numel() == 0:
            return
        with self._lock:
            if not self._seen_this_step.isdisjoint(payload.names):
                self._end_step()
            self._seen_this_step.update(payload.names)
            workspace = self._workspace(payload, transport)
        self._finite_this_step.append(self._exchange(payload.buffer, workspace, transport))

    def warm_up(self, payload: Payload, transport: Transport) -> None:
        type(self)(self.config).reduce(payload, transport)

    def _end_step(self) -> None:
        flags, self._finite_this_step = self._finite_this_step, []
        self._seen_this_step.clear()
        if not flags:
            return
        failed = ~torch.stack([flag.to(flags[0].device) for flag in flags]).all()
        if failed.is_cpu and not failed:  # on a device, the host cannot look without waiting
            return
        for _, residual, _ in self._buckets.values():
            residual.masked_fill_(failed.to(residual.device), 0)

    def _workspace(self, payload: Payload, transport: Transport) -> Workspace:
        names, buffer = tuple(payload.names), payload.buffer
        shapes = [(view.shape, view.stride()) for view in payload.views]
        layout = (buffer.dtype, buffer.device, len(buffer), transport.rank, transport.world, shapes)
        if names not in self._buckets or self._buckets[names][0] != layout:
            residual, workspace = self._prepare(payload, transport)
            self._move_in(payload, residual)
            moved = set(names)
            self._buckets = {old: bucket for old, bucket in self._buckets.items() if moved.isdisjoint(old)}
            self._buckets[names] = (layout, residual, workspace)
        return self._buckets[names][2]

    def _move_in(self, payload: Payload, residual: torch.Tensor) -> None:
        offset = 0
        for name, view in zip(payload.names, real_views(payload), strict=True):
            part = residual.as_strided(view.shape, view.stride(), offset)
            before = self._residuals.get(name)
            if before is not None and before.shape == part.shape:  # else the parameter was replaced
                part.copy_(before)
            self._residuals[name] = part
            offset += view.numel()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            self._end_step()
            return {"codec": self.config.name, "residuals": host_copies(self._residuals)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An empty state, such as one saved with no codec on, starts afresh."""
        if state and state.get("codec") != self.config.name:
            origin = f'codec "{state["codec"]}"' if "codec" in state else "no built-in codec"
            raise ConfigError(f'This state comes from {origin}, but codec.name is "{self.config.name}".')
        with self._lock:
            self._residuals = host_copies(state.get("residuals", {}))
            self._buckets, self._finite_this_step = {}, []
            self._seen_this_step.clear()


def host_copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies that own their memory, so that later steps do not change a checkpoint."""
    return {
        name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
