"""Divide a validation set among the ranks, with no sample repeated or dropped."""

from collections.abc import Iterator

from torch.utils.data import Sampler

from gradhooks.data.arguments import rank_and_world, whole_number


class EvalSampler(Sampler[int]):
    """A `DataLoader`'s `sampler`, which gives each of `size` samples to exactly one rank.

    The ranks' shares differ by at most one sample, and a share may be empty. So add up sums and counts on
    each rank, and all-reduce them once, after the loop.
    """

    def __init__(self, size: int) -> None:
        self.size = whole_number("EvalSampler: size", size, least=0)

    def __len__(self) -> int:
        return len(self._share())

    def __iter__(self) -> Iterator[int]:
        return iter(self._share())

    def _share(self) -> range:
        rank, world = rank_and_world()
        return range(rank, self.size, world)
