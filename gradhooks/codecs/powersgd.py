"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each matrix travels as two thin factors.

One step of power iteration, started from the last step's Q: sum P = M Q over ranks, make P orthonormal,
sum Q = M' P over ranks, and take P Q' as the result. Vectors and small matrices travel whole, beside P.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.codecs.base import Payload
from gradhooks.codecs.feedback import FeedbackCodec, host_copies, real_views, working_dtype
from gradhooks.comm.transport import Transport
from gradhooks.config import CodecConfig


@dataclass(frozen=True)
class _Matrix:
    span: slice
    residual: torch.Tensor
    p: torch.Tensor
    q: torch.Tensor
    seed: torch.Tensor
    """Random columns, the same on all ranks, for wherever `q` offers no direction to start from."""

    def start(self) -> torch.Tensor:
        """The last Q with its columns scaled to 1. A column that was zero or non-finite starts again."""
        scaled = self.q / self.q.abs().amax(0)
        return torch.where(scaled.isfinite().all(0), scaled, self.seed)


@dataclass(frozen=True)
class _Workspace:
    residual: torch.Tensor
    first_round: torch.Tensor
    second_round: torch.Tensor
    matrices: list[_Matrix]
    whole: list[tuple[slice, torch.Tensor]]
    """The span of each tensor that is not compressed, and its place in the first round."""


class PowerSGD(FeedbackCodec[_Workspace]):
    def __init__(self, config: CodecConfig) -> None:
        super().__init__(config)
        self._factors: dict[str, torch.Tensor] = {}

    def _prepare(self, payload: Payload, transport: Transport) -> tuple[torch.Tensor, _Workspace]:
        rank = self.config.rank
        residual = torch.zeros_like(payload.buffer, dtype=working_dtype(payload.buffer))
        views = real_views(payload)
        shapes = [_matrix_shape(view, rank) for view in views]
        first = [
            shape[0] * rank if shape else view.numel() for view, shape in zip(views, shapes, strict=True)
        ]
        second = [shape[1] * rank if shape else 0 for shape in shapes]
        workspace = _Workspace(
            residual, residual.new_zeros(sum(first)), residual.new_zeros(sum(second)), [], []
        )
        places = zip(workspace.first_round.split(first), workspace.second_round.split(second), strict=True)
        span = slice(0, 0)
        for name, view, shape, (p, q) in zip(payload.names, views, shapes, places, strict=True):
            span = slice(span.stop, span.stop + view.numel())
            if shape:
                factors = p.view(-1, rank), self._carry_over(name, q.view(-1, rank))
                workspace.matrices.append(
                    _Matrix(span, residual[span].view(shape), *factors, _seed(name, factors[1]))
                )
            else:
                workspace.whole.append((span, p))
        return residual, workspace

    def _carry_over(self, name: str, q: torch.Tensor) -> torch.Tensor:
        before = self._factors.get(name)
        if before is not None and before.shape == q.shape:
            q.copy_(before)
        self._factors[name] = q
        return q

    def _exchange(self, buffer: torch.Tensor, workspace: _Workspace, transport: Transport) -> torch.Tensor:
        residual = workspace.residual.add_(buffer)
        for span, place in workspace.whole:
            place.copy_(residual[span])
            residual[span].zero_()
        for matrix in workspace.matrices:
            torch.mm(matrix.residual, matrix.start(), out=matrix.p)
        transport.all_reduce(workspace.first_round)
        for span, place in workspace.whole:
            buffer[span].copy_(place)
        finite = workspace.first_round.isfinite().all()
        for matrix in workspace.matrices:
            matrix.p.copy_(torch.linalg.qr(matrix.p).Q)
            torch.mm(matrix.residual.T, matrix.p, out=matrix.q)
            matrix.residual.addmm_(matrix.p, matrix.q.T, alpha=-1)
        if workspace.matrices:
            transport.all_reduce(workspace.second_round)
        for matrix in workspace.matrices:
            _multiply_into(buffer[matrix.span].view_as(matrix.residual), matrix.p, matrix.q.T)
        return finite & workspace.second_round.isfinite().all()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"factors": host_copies(self._factors)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._factors = host_copies(state.get("factors", {}))


def _matrix_shape(view: torch.Tensor, rank: int) -> tuple[int, int] | None:
    """The tensor as a matrix in memory order, which needs no copy; None unless that halves the bytes."""
    sizes = [size for _, size in sorted(zip(view.stride(), view.shape, strict=True)) if size > 1]
    if len(sizes) < 2 or view.numel() == 0:
        return None
    rows, columns = sizes[-1], view.numel() // sizes[-1]
    return (rows, columns) if 2 * (rows + columns) * rank <= rows * columns else None


def _seed(name: str, like: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty_like(like).normal_(generator=generator)


def _multiply_into(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(torch.mm(left, right))
