"""Ray Train: give `TorchTrainer` the loop inside `with_gradhooks`, and change nothing else.

python examples/with_ray_train.py   # on a node of a running Ray cluster
"""

import tempfile
from typing import Any

import torch
from torch import nn

from gradhooks.integrations.ray_train import with_gradhooks


def build() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))


def fit(model: nn.Module, rank: int, steps: int) -> float:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(rank)
    for _ in range(steps):
        x = torch.randn(32, 16).to(next(model.parameters()).device)
        loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def train_loop(settings: dict[str, Any]) -> None:
    import ray.train.torch

    model = ray.train.torch.prepare_model(build())
    rank = ray.train.get_context().get_world_rank()
    loss = fit(model, rank, settings["steps"])
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), f"{folder}/weights.pt")
        ray.train.report({"loss": loss}, ray.train.Checkpoint.from_directory(folder) if rank == 0 else None)


def main(storage_path: str | None = None, gradhooks_config: dict[str, Any] | None = None) -> Any:
    import ray.train.torch

    trainer = ray.train.torch.TorchTrainer(
        with_gradhooks(train_loop, gradhooks_config),
        train_loop_config={"steps": 30},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=storage_path),
    )
    return trainer.fit()


if __name__ == "__main__":
    import ray

    ray.init(address="auto")
    print(main().metrics)
