"""The demo's training loop. An ordinary script: `torchrun --nproc-per-node 2 -m gradhooks.demo.train`."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

import gradhooks
from gradhooks.comm.startup import nccl_as_own_host
from gradhooks.demo import data
from gradhooks.demo.model import LanguageModel, loss

BATCH = 8
LEARNING_RATE = 3e-3
WARMUP_STEPS = 10
PRINT_EVERY = 10


def make_optimizer(model: torch.nn.Module, steps: int) -> tuple[torch.optim.Optimizer, LambdaLR]:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    return optimizer, LambdaLR(optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - 0.9 * step / steps))


def train(steps: int, device: torch.device) -> None:
    torch.manual_seed(0)
    net = LanguageModel().to(device)
    model = gradhooks.DataParallel(net)
    optimizer, schedule = make_optimizer(model, steps)
    text = data.load_text()
    size = sum(parameter.numel() for parameter in net.parameters())
    _say(f"training {size:,} parameters on {len(text) / 1e6:.1f} MB of Python source, on {device.type}")

    recent = []
    batches = data.batches(text, BATCH, net.context, seed=dist.get_rank())
    for step, (tokens, targets) in zip(range(1, steps + 1), batches, strict=False):
        optimizer.zero_grad()
        value = loss(model(tokens.to(device)), targets.to(device))
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        recent.append(value.detach())
        if step in (1, steps) or step % PRINT_EVERY == 0:
            _say(f"step {step:{len(str(steps))}}/{steps}  loss {torch.stack(recent).mean().item():.3f}")
            recent.clear()


def share_gpu() -> None:
    """NCCL lets ranks share a machine's only GPU if it takes them for separate hosts."""
    if torch.cuda.device_count() == 1 < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        os.environ.update(nccl_as_own_host(f"gradhooks-{os.environ['RANK']}"))
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be 1 or more")
    share_gpu()
    train(steps, gradhooks.init())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
