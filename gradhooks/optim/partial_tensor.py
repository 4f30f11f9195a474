"""What torch.distributed.checkpoint gets in place of a whole state tensor, so that nothing is gathered.

The three methods with two underscores are its protocol for a tensor that is spread over ranks. Any other use
fetches the whole tensor, so that `torch.save` of such a state dict never writes a part.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from gradhooks._torch import optim as internals
from gradhooks._torch.ddp import map_tensors
from gradhooks.errors import GradhooksError


def is_distributed_checkpoint(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint.")


@dataclass
class _Rest:
    fetch: Callable[[], torch.Tensor] | None

    def __deepcopy__(self, memo: object) -> "_Rest":
        """`async_save` copies a tensor's attributes, and then writes only this rank's part."""
        return _Rest(None)


class PartialTensor(torch.Tensor):
    own: torch.Tensor | None
    """This rank's part. Until a load replaces it, it is the optimizer's live state."""
    offsets: tuple[int, ...]
    fetched: torch.Tensor | None
    """The whole. Once it is there, it stands for the values, which may have been written."""
    rest: _Rest
    __torch_function__ = internals.no_torch_function

    @classmethod
    def of(
        cls,
        shape: torch.Size,
        dtype: torch.dtype,
        own: torch.Tensor | None,
        offsets: tuple[int, ...],
        fetch: Callable[[], torch.Tensor] | None,
    ) -> "PartialTensor":
        tensor = internals.make_tensor_without_memory(cls, shape, dtype=dtype, device="cpu")
        tensor.own, tensor.offsets, tensor.fetched, tensor.rest = own, offsets, None, _Rest(fetch)
        return tensor

    def whole(self) -> torch.Tensor:
        if self.fetched is None:
            if self.rest.fetch is None:
                raise GradhooksError("this copy of the optimizer's state holds only one rank's share")
            self.fetched = self.rest.fetch()
        return self.fetched

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        offsets = torch.Size(self.offsets)
        return [] if self.own is None else [ChunkStorageMetadata(offsets, self.own.shape)]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: object) -> torch.Tensor:
        assert self.own is not None
        if self.fetched is None:
            return self.own
        return self.fetched[tuple(slice(a, a + n) for a, n in zip(self.offsets, self.own.shape, strict=True))]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors(whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    def new_empty(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`async_save` makes its copy this way."""
        if is_distributed_checkpoint(sys._getframe(1)):
            return PartialTensor.of(self.shape, self.dtype, None, self.offsets, None)
        return super().new_empty(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.rest.fetch is None and self.fetched is None:  # on its way to `async_save`'s process
            return PartialTensor.of, (self.shape, self.dtype, self.own, self.offsets, None)
        return self.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.whole().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PartialTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().numpy(force=force)

    def tolist(self) -> Any:
        return self.whole().tolist()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.whole() if isinstance(tensor, PartialTensor) else tensor
