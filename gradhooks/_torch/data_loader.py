"""The inside of a `DataLoader`'s iterator."""

from typing import Any

from gradhooks._torch.names import find, needs
from gradhooks._torch.patches import Decorator, Patch

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"


@needs(_ITERATOR)
def decorate_next_batch(changes: Patch, decorator: Decorator) -> None:
    """Put `decorator` around the call with which a loop takes a batch from any `DataLoader`."""
    changes.wrap(find(_ITERATOR), "__next__", decorator)


def batch_sampler_of(iterator: Any) -> object:
    return iterator._index_sampler
