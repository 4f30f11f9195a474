"""The data and the models of `--lengths`: sequences of unequal length, and each contender's batches."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DistributedSampler

from gradhooks import data
from gradhooks.bench.large_models import MODELS, Block, LanguageModel
from gradhooks.bench.spec import GLOBAL_BATCH, Contender

MEDIAN, SIGMA, LONGEST = 150, 0.9, 2048
_SORTED_BATCHES = 50  # length grouping sorts this many of a rank's batches at a time, as Transformers does
_IGNORED = -100

_MODELS: dict[str, Callable[[], nn.Module]] = MODELS | {
    "tiny-lm": lambda: LanguageModel(512, 64, [Block(64, 256, True) for _ in range(2)], 1, LONGEST)
}


def draw_lengths(size: int) -> list[int]:
    """They are log-normal, and the same on every call."""
    lengths = torch.empty(size).log_normal_(math.log(MEDIAN), SIGMA, generator=torch.manual_seed(0))
    return lengths.round().clamp(1, LONGEST).long().tolist()


def batches(contender: Contender, lengths: list[int], padded: bool) -> Iterator[list[int]]:
    """This rank's batches for one epoch. All contenders but the grouped one have the same global batches."""
    rank, world = dist.get_rank(), dist.get_world_size()
    if contender.kind == "gradhooks":
        return iter(data.BatchSampler(len(lengths), GLOBAL_BATCH, lengths=lengths, padded=padded))
    size = GLOBAL_BATCH // world
    if not contender.groups_by_length:
        return iter(BatchSampler(DistributedSampler(lengths), size, drop_last=False))  # type: ignore[arg-type]
    shuffled = torch.randperm(len(lengths), generator=torch.manual_seed(0))
    by_length = partial(sorted, key=lengths.__getitem__, reverse=True)
    order = [sample for part in shuffled.split(_SORTED_BATCHES * size) for sample in by_length(part.tolist())]
    return iter(list(BatchSampler(order, size, drop_last=False))[rank::world])


def collate(lengths: list[int], padded: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and targets. A packed batch is one row that holds all its sequences."""
    rows = [torch.arange(length) % 512 for length in lengths]
    if not padded:
        return (tokens := torch.cat(rows)[None]), tokens
    targets = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=_IGNORED)
    return targets.clamp(min=0), targets


class SequenceModel(nn.Module):
    """One of the benchmark's language models, on padded or packed sequences."""

    def __init__(self, name: str) -> None:
        super().__init__()
        model = _MODELS[name]()
        assert isinstance(model, LanguageModel)
        self.embed, self.blocks, self.norm, self.head = model.embed, model.blocks, model.norm, model.head

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor, packed: list[int] | None) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, packed)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=_IGNORED)
