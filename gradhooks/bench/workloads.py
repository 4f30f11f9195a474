"""The benchmark's models. Each takes a batch from its `batch` method and returns the loss."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from gradhooks.errors import UnsupportedError

Batch = tuple[torch.Tensor, ...]


class Workload(nn.Module):
    samples: int
    """In each rank's batch."""

    def batch(self, generator: torch.Generator) -> Batch:
        """One rank's random inputs for one step. Their size is fixed, so that runs can be compared."""
        raise NotImplementedError

    def repeated_blocks(self) -> list[nn.Module]:
        """The units that FSDP2 gathers one by one."""
        stacks = (stack for name, stack in self.named_modules() if name in ("blocks", "model.transformer.h"))
        return [block for stack in stacks for block in stack.children()]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(Workload):
    """A 51 MiB language model. As in distilgpt2, its tied embedding is 47% of the bytes."""

    VOCABULARY, WIDTH, LENGTH, LAYERS = 16384, 384, 128, 4
    samples = 2

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(self.VOCABULARY, self.WIDTH)
        self.positions = nn.Embedding(self.LENGTH, self.WIDTH)
        self.blocks = nn.Sequential(*(_Block(self.WIDTH, heads=self.WIDTH // 64) for _ in range(self.LAYERS)))
        self.norm = nn.LayerNorm(self.WIDTH)
        self.head = nn.Linear(self.WIDTH, self.VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.tokens(text[:, :-1]) + self.positions(torch.arange(self.LENGTH, device=text.device))
        return F.cross_entropy(self.head(self.norm(self.blocks(x))).flatten(0, 1), text[:, 1:].flatten())

    def batch(self, generator: torch.Generator) -> Batch:
        return (torch.randint(self.VOCABULARY, (self.samples, self.LENGTH + 1), generator=generator),)


class Gpt2(Transformer):
    """GPT-2 small's shapes: 148 tensors, 475 MiB."""

    VOCABULARY, WIDTH, LENGTH, LAYERS = 50257, 768, 1024, 12
    samples = 1


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet18(Workload):
    """The ImageNet layout: 11,689,512 parameters, 45 MiB."""

    SIDE = 64
    samples = 32

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.blocks = nn.Sequential(*map(_Residual, widths, widths[1:]))
        self.head = nn.Linear(512, 1000)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)

    def batch(self, generator: torch.Generator) -> Batch:
        images = torch.randn(self.samples, 3, self.SIDE, self.SIDE, generator=generator)
        return images, torch.randint(1000, (self.samples,), generator=generator)


class SmallTensors(Workload):
    """A deep residual stack of narrow linear layers, where the cost for each parameter dominates."""

    def __init__(self, tensors: int, width: int, rows: int) -> None:
        super().__init__()
        self.samples, self.width = rows, width
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = torch.add(x, layer(x).tanh(), alpha=0.02)
        return F.mse_loss(x, target)

    def batch(self, generator: torch.Generator) -> Batch:
        return tuple(torch.randn(self.samples, self.width, generator=generator) for _ in range(2))


class BareParameters(Workload):
    """Parameters that one op consumes, so that the step is little more than what each of them costs."""

    samples = 1

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.parts = nn.ParameterList(torch.randn(16) for _ in range(tensors))
        self._plain = list(self.parts)

    def forward(self, target: torch.Tensor) -> torch.Tensor:
        return (torch.cat(self._plain) - target).square().sum(1).mean()

    def batch(self, generator: torch.Generator) -> Batch:
        return (torch.randn(self.samples, 16 * len(self._plain), generator=generator),)


class DistilGpt2(Workload):
    """distilbert/distilgpt2 with its published weights, from the Hugging Face hub or its cache."""

    LENGTH = 128
    samples = 2

    def __init__(self) -> None:
        super().__init__()
        try:
            from transformers import AutoModelForCausalLM
        except ImportError:
            raise UnsupportedError("The distilgpt2 workload needs `pip install transformers`.") from None
        self.model: nn.Module = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.train()

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=text, labels=text, use_cache=False).loss

    def batch(self, generator: torch.Generator) -> Batch:
        return (torch.randint(50257, (self.samples, self.LENGTH), generator=generator),)


_WORKLOADS: dict[str, Callable[[], Workload]] = {
    "transformer": Transformer,
    "gpt2": Gpt2,
    "resnet18": ResNet18,
    "tensors": lambda: SmallTensors(1000, width=64, rows=16),
    "distilgpt2": DistilGpt2,
    "hooks-1k": lambda: BareParameters(1000),
    "hooks-10k": lambda: BareParameters(10_000),
}


def build(name: str, samples: int | None = None) -> Workload:
    """The same initial weights on every call."""
    torch.manual_seed(0)
    workload = _WORKLOADS[name]()
    workload.samples = samples or workload.samples
    return workload
