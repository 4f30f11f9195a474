"""Times all contenders in one process on each rank, in turns, and compares the weights they end with."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.bench.spec import Job
from gradhooks.bench.trainer import Trainer

STEPS_PER_TURN = 3


def measure(job: Job, device: torch.device, progress: Callable[[str], None]) -> dict[str, Any]:
    trainers = [Trainer(contender, job, device) for contender in job.contenders]
    initial = {name: tensor.clone() for name, tensor in trainers[0].net.state_dict().items()}
    for trainer in trainers:
        progress(f"warming up {trainer.contender.name}")
        for index in range(trainer.contender.warm_up):
            trainer.step(index)
        # Warm-ups differ in length. SGD has no state, so this puts all contenders level again.
        trainer.net.load_state_dict(initial)
    gc.collect()
    gc.freeze()  # or a collection would walk every contender's objects on one contender's time
    times = torch.zeros(len(trainers), job.steps, dtype=torch.float64)
    for done, (position, index) in enumerate(schedule(len(trainers), job.steps)):
        if done % (STEPS_PER_TURN * len(trainers)) == 0:
            progress(f"timing step {index + 1} of {job.steps}")
        times[position, index] = trainers[position].step(index)
    slowest = _largest_over_ranks(times, device)
    reference = next((t for t in trainers if t.contender.kind == "ddp" and not t.contender.lossy), None)
    parameters = list(trainers[0].net.parameters())
    return {
        "parameters": len(parameters),
        "bytes": sum(parameter.nbytes for parameter in parameters),
        "contenders": [
            {"step_ms": row, "weight_gap": _weight_gap(trainer, reference, initial), "plan": _plan(trainer)}
            for trainer, row in zip(trainers, slowest, strict=True)
        ],
    }


def schedule(contenders: int, steps: int) -> Iterator[tuple[int, int]]:
    """(contender, step) in running order: a few steps each in turn, and each round starts one further on."""
    for number, first in enumerate(range(0, steps, STEPS_PER_TURN)):
        for offset in range(contenders):
            for index in range(first, min(first + STEPS_PER_TURN, steps)):
                yield (number + offset) % contenders, index


@torch.no_grad()
def _weight_gap(
    trainer: Trainer, reference: Trainer | None, initial: dict[str, torch.Tensor]
) -> float | None:
    """The worst distance of any parameter from DDP's on any rank, as a share of how far DDP's has moved."""
    if reference is None:
        return None
    gaps = []
    for (name, theirs), ours in zip(reference.net.named_parameters(), trainer.net.parameters(), strict=True):
        rounding = 1e-5 * theirs.norm() + 1e-12  # all there is to a parameter that hardly moves
        gaps.append((ours - theirs).norm() / ((theirs - initial[name]).norm() + rounding))
    return _largest_over_ranks(torch.stack(gaps).nan_to_num(1e9, 1e9).max(), trainer.device)


def _largest_over_ranks(tensor: torch.Tensor, device: torch.device) -> Any:
    tensor = tensor.to(device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def _plan(trainer: Trainer) -> str | None:
    return str(trainer.wrapper.plan) if trainer.contender.kind == "gradhooks" else None
