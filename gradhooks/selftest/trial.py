"""A small model, and its mean gradients worked out in one process with no communication."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradhooks.parallel import DataParallel

Gradients = dict[str, torch.Tensor | None]
VOCABULARY, WIDTH = 4096, 64


class Net(nn.Module):
    """A tied embedding, a layer that is used twice, and experts of which each rank uses its own."""

    def __init__(self, recompute: bool, experts: int) -> None:
        super().__init__()
        self.recompute = recompute
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.shared = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens: torch.Tensor, expert: int) -> torch.Tensor:
        x = self.embed(tokens)
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=True) if self.recompute else self.shared(x)
        return self.head(self.experts[expert](x)).square().mean()


class Trial:
    """Backward passes on fixed weights, with another batch for each rank and step."""

    def __init__(
        self, device: torch.device, steps: int = 3, recompute: bool = False, experts: int = 1
    ) -> None:
        torch.manual_seed(0)
        self.rank, self.world, self.steps = dist.get_rank(), dist.get_world_size(), steps
        self.net = Net(recompute, experts).to(device)
        self._plain = copy.deepcopy(self.net)
        self._tokens = torch.randint(VOCABULARY, (steps, self.world, 16)).to(device)

    def wrap(self, **config: Any) -> DataParallel:
        strategy = {"name": "size", "bucket_size": "8 KiB"}
        return DataParallel(
            self.net, config={"strategy": strategy, "watchdog": {"abort_after": "2 min"}, **config}
        )

    def loss(self, model: Callable[..., torch.Tensor], step: int, rank: int | None = None) -> torch.Tensor:
        rank = self.rank if rank is None else rank
        return model(self._tokens[step, rank], (step + rank) % len(self.net.experts))

    def gradients(self) -> Gradients:
        """Copies, made on the current stream with no wait of their own."""
        return {name: None if p.grad is None else p.grad.clone() for name, p in self.net.named_parameters()}

    def run(self, model: nn.Module) -> list[Gradients]:
        found = []
        for step in range(self.steps):
            model.zero_grad()
            self.loss(model, step).backward()
            found.append(self.gradients())
        return found

    def expected(self, *steps: int) -> Gradients:
        """The mean over ranks of the gradients of these steps' batches, added up."""
        self._plain.zero_grad()
        for step in steps:
            for rank in range(self.world):
                (self.loss(self._plain, step, rank) / self.world).backward()
        return {name: parameter.grad for name, parameter in self._plain.named_parameters()}

    def judge(self, found: list[Gradients], tolerance: float = 1e-4) -> str | None:
        for step, gradients in enumerate(found):
            if problem := difference(gradients, self.expected(step), tolerance):
                return f"step {step}: {problem}"
        return None


def difference(found: Gradients, expected: Gradients, tolerance: float = 1e-4) -> str | None:
    """The first tensor that is off by more than `tolerance` times its size."""
    for name, right in expected.items():
        got = found[name]
        if got is None or right is None:
            if got is not right:
                return f"{name} {'has no' if got is None else 'should have no'} gradient"
        elif not (error := float((got - right).norm() / right.norm())) <= tolerance:
            return f"{name} is off by {error:.2g} of its size"
    return None
