"""The models that `--cluster` trains. They have published shapes, and are too large for CPU ranks."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from gradhooks.bench.workloads import Batch, Workload

_HEAD = 64


class Block(nn.Module):
    def __init__(
        self, width: int, hidden: int, causal: bool, gated: bool = False, key_width: int = 0
    ) -> None:
        """A `gated` one is Llama's, with no biases. With a `key_width`, heads share their keys and values."""
        super().__init__()
        self.causal, linear = causal, partial(nn.Linear, bias=not gated)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.ModuleList(
            linear(width, each) for each in (width, key_width or width, key_width or width)
        )
        self.out = linear(width, width)
        self.up = nn.ModuleList(linear(width, hidden) for _ in range(1 + gated))
        self.down = linear(hidden, width)

    def forward(self, x: torch.Tensor, packed: list[int] | None = None) -> torch.Tensor:
        """`packed` has the lengths of the sequences that share one row. Each attends only to itself."""
        normed = self.norm1(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for layer in self.qkv)
        attend = partial(F.scaled_dot_product_attention, is_causal=self.causal, enable_gqa=True)
        if packed is None:
            mixed = attend(q, k, v)
        else:
            mixed = torch.cat(list(map(attend, *(each.split(packed, dim=2) for each in (q, k, v)))), dim=2)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        hidden = F.gelu(self.up[0](normed))
        return x + self.down(hidden * self.up[1](normed) if len(self.up) > 1 else hidden)


class LanguageModel(Workload):
    """Its output layer is tied to its embedding."""

    def __init__(self, words: int, width: int, blocks: list[Block], samples: int, length: int) -> None:
        super().__init__()
        self.samples, self.length = samples, length
        self.embed, self.blocks = nn.Embedding(words, width), nn.Sequential(*blocks)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.norm(self.blocks(self.embed(tokens))))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def batch(self, generator: torch.Generator) -> Batch:
        return (torch.randint(self.embed.num_embeddings, (self.samples, self.length), generator=generator),)


class VisionModel(Workload):
    PATCHES, PATCH_VALUES = 197, 768
    samples = 32

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.patches = nn.Linear(self.PATCH_VALUES, width)
        self.blocks = nn.Sequential(*(Block(width, 4 * width, causal=False) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.patches(patches))[:, 0])).float().square().mean()

    def batch(self, generator: torch.Generator) -> Batch:
        return (torch.randn(self.samples, self.PATCHES, self.PATCH_VALUES, generator=generator),)


MODELS: dict[str, Callable[[], Workload]] = {
    "gpt2": lambda: LanguageModel(50304, 768, [Block(768, 3072, True) for _ in range(12)], 12, 1024),
    "llama-1b": lambda: LanguageModel(
        128256, 2048, [Block(2048, 8192, True, gated=True, key_width=512) for _ in range(16)], 2, 2048
    ),
    "vit-l": lambda: VisionModel(24, 1024),
}
