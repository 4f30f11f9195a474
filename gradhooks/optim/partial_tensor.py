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

from gradhooks._torch import subclasses
from gradhooks._torch.ddp import map_tensors
from gradhooks.errors import GradhooksError
from gradhooks.sharded.split import Split
from gradhooks.sharded.tensor import plain
from gradhooks.sharded.value import ShardedValue, edited_shares, fetch_to_host

_ONE_SHARE = "this copy of a sharded optimizer's state holds only one rank's share"


def is_distributed_checkpoint(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint.")


@dataclass
class _Rest:
    fetch: Callable[[], torch.Tensor] | None

    def __deepcopy__(self, memo: object) -> "_Rest":
        """`async_save` copies a tensor's attributes, and then writes only this rank's part."""
        return _Rest(None)


class PartialTensor(subclasses.Memoryless):
    division: Split
    rank: int
    share: torch.Tensor
    """This rank's, flat. Unless the script has edited the state, it is the optimizer's live state."""
    fetched: torch.Tensor | None
    """The whole. Once it is there, it stands for the values, which may have been written."""
    rest: _Rest
    __torch_function__ = subclasses.no_torch_function

    @staticmethod
    def over(value: ShardedValue, rank: int) -> "PartialTensor":
        key = value.publication and value.publication.key

        def fetch() -> torch.Tensor:
            if key != (value.publication and value.publication.key):
                raise GradhooksError(
                    "this state came from torch.distributed.checkpoint, and holds only this rank's share of "
                    "it. The optimizer has gone on since, so the rest is no longer there. To keep a copy, "
                    "use optimizer.state_dict()."
                )
            return fetch_to_host([value])[0]

        if value.is_overwritten():
            share = value.split.share_of(value.to_read(), rank).clone()
        else:
            [share] = edited_shares([value], rank, copies=False)
        return PartialTensor.of(value.split, rank, share, fetch)

    @staticmethod
    def of(
        split: Split, rank: int, share: torch.Tensor, fetch: Callable[[], torch.Tensor] | None
    ) -> "PartialTensor":
        tensor = subclasses.make_memoryless(PartialTensor, split.shape, None, share.dtype, "cpu", _ONE_SHARE)
        tensor.division, tensor.rank, tensor.share = split, rank, share
        tensor.fetched, tensor.rest = None, _Rest(fetch)
        return tensor

    def whole(self) -> torch.Tensor:
        if self.fetched is None:
            if self.rest.fetch is None:
                raise GradhooksError(_ONE_SHARE)
            self.fetched = self.rest.fetch()
        return self.fetched

    def take_real_memory(self) -> None:
        subclasses.set_data(self, self.whole())

    def data_ptr(self) -> int:
        """`async_save` takes a tensor with this address for one that has no memory."""
        return 0 if is_distributed_checkpoint(sys._getframe(1)) else self.whole().data_ptr()

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in self.division.boxes(self.rank)]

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

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        box = next(box for box in self.division.boxes(self.rank) if box[0] == tuple(index.offset))
        if self.fetched is None:
            return self.division.box_in(self.share, self.rank, box)
        return self.fetched[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors(whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    def new_empty(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`async_save` makes its copy this way."""
        if is_distributed_checkpoint(sys._getframe(1)):
            return PartialTensor.of(self.division, self.rank, self.share.new_empty(0), None)
        return super().new_empty(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.rest.fetch is None and self.fetched is None:  # on its way to `async_save`'s process
            return PartialTensor.of, (self.division, self.rank, self.share, None)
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
    return tensor.whole() if isinstance(tensor, PartialTensor) else plain(tensor)
