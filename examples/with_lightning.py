"""Lightning: pass `strategy=GradhooksStrategy()`, with automatic or manual optimisation.

python examples/with_lightning.py [--manual]
"""

import sys
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradhooks.integrations.lightning import GradhooksStrategy


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> Any:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.02)


class Gan(lightning.LightningModule):
    """Two backward passes in each step, each over half of the parameters. DDP needs a flag for that."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(16, 1), nn.Linear(1, 1)

    def training_step(self, batch: list[torch.Tensor]) -> None:
        noise, real = batch
        optimizers: Any = self.optimizers()
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            gap = self.critic(real).tanh().mean() - self.critic(self.generator(noise)).tanh().mean()
            optimizer.zero_grad()
            self.manual_backward(sign * gap)
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self) -> Any:
        return [torch.optim.SGD(part.parameters(), lr=0.02) for part in (self.generator, self.critic)]


def fit(strategy: DDPStrategy, manual: bool, accelerator: str = "auto") -> lightning.LightningModule:
    torch.manual_seed(0)
    x = torch.randn(256, 16)
    model = Gan() if manual else Regression()
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=2,
        max_epochs=1,
        accumulate_grad_batches=1 if manual else 2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(x, x.sum(dim=1, keepdim=True)), batch_size=8))
    return model


if __name__ == "__main__":
    fit(GradhooksStrategy(), "--manual" in sys.argv, "cuda" if torch.cuda.device_count() > 1 else "cpu")
