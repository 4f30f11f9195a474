"""Times all contenders in one process on each rank, in turns, and compares the weights they end with."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.bench import link
from gradhooks.bench.spec import Job
from gradhooks.bench.trainer import Trainer, whole

STEPS_PER_TURN = 3


def measure(job: Job, device: torch.device, progress: Callable[[str], None]) -> dict[str, Any]:
    trainers = [Trainer(contender, job, device) for contender in job.contenders]
    initial = {name: whole(tensor).clone() for name, tensor in trainers[0].net.state_dict().items()}
    reference = next((t for t in trainers if t.contender.kind == "ddp" and not t.contender.lossy), None)
    for trainer in trainers:
        progress(f"warming up {trainer.contender.name}")
        _warm_up(trainer, initial)
    gradient_gaps = [reference and _gradient_gap(trainer, reference) for trainer in trainers]
    times = _largest_over_ranks(_take_turns(trainers, job.steps, progress), device)
    rows = [
        {
            "step_ms": step_ms,
            "gradient_gap": gradient_gap,
            "weight_gap": reference and _weight_gap(trainer, reference, initial),
            "plan": _plan(trainer),
        }
        for trainer, step_ms, gradient_gap in zip(trainers, times, gradient_gaps, strict=True)
    ]
    if job.on_link:
        for trainer, row in zip(trainers, rows, strict=True):
            row["sent_bytes"] = _bytes_a_step(trainer)
    sizes = [parameter.numel() * parameter.element_size() for parameter in trainers[0].net.parameters()]
    return {
        "parameters": len(sizes),
        "bytes": sum(sizes),
        "batch": trainers[0].net.samples,
        "contenders": rows,
    }


def _warm_up(trainer: Trainer, initial: dict[str, torch.Tensor]) -> None:
    """Warm-ups differ in length, but all end with the same step from the same weights, and undo it."""
    for index in range(1, trainer.contender.warm_up):
        trainer.step(index)
    trainer.restore(initial)
    trainer.optimizer.zero_grad()
    trainer.step(0)
    trainer.restore(initial)


def _take_turns(trainers: list[Trainer], steps: int, progress: Callable[[str], None]) -> torch.Tensor:
    gc.collect()
    gc.freeze()  # or a collection would walk every contender's objects on one contender's time
    times = torch.zeros(len(trainers), steps, dtype=torch.float64)
    for done, (position, index) in enumerate(schedule(len(trainers), steps)):
        if done % (STEPS_PER_TURN * len(trainers)) == 0:
            progress(f"timing step {index + 1} of {steps}")
        times[position, index] = trainers[position].step(index)
    return times


def schedule(contenders: int, steps: int) -> Iterator[tuple[int, int]]:
    """(contender, step) in running order: a few steps each in turn, and each round starts one further on."""
    for number, first in enumerate(range(0, steps, STEPS_PER_TURN)):
        for offset in range(contenders):
            for index in range(first, min(first + STEPS_PER_TURN, steps)):
                yield (number + offset) % contenders, index


def _bytes_a_step(trainer: Trainer) -> float:
    """What the busiest rank's interface sends, with headers. A barrier shows that all of it has left."""
    dist.barrier()
    before = link.bytes_sent()
    for index in range(STEPS_PER_TURN):
        trainer.step(index)
    dist.barrier()
    return _largest_over_ranks(torch.tensor(link.bytes_sent() - before), trainer.device) / STEPS_PER_TURN


def _gradient_gap(trainer: Trainer, reference: Trainer) -> float:
    """The worst distance of any gradient from DDP's on any rank, as a share of its size."""
    gaps = []
    for theirs, ours in zip(reference.net.parameters(), trainer.net.parameters(), strict=True):
        assert theirs.grad is not None and ours.grad is not None  # every workload uses all its parameters
        gaps.append((whole(ours.grad) - theirs.grad).norm() / (theirs.grad.norm() + 1e-12))
    return _worst(gaps, trainer.device)


@torch.no_grad()
def _weight_gap(trainer: Trainer, reference: Trainer, initial: dict[str, torch.Tensor]) -> float:
    """The worst distance of any parameter from DDP's on any rank, as a share of how far DDP's has moved."""
    gaps = []
    for (name, theirs), ours in zip(reference.net.named_parameters(), trainer.net.parameters(), strict=True):
        rounding = 1e-5 * theirs.norm() + 1e-12  # all there is to a parameter that hardly moves
        gaps.append((whole(ours) - theirs).norm() / ((theirs - initial[name]).norm() + rounding))
    return _worst(gaps, trainer.device)


def _worst(gaps: list[torch.Tensor], device: torch.device) -> float:
    return _largest_over_ranks(torch.stack(gaps).nan_to_num(1e9, 1e9).max(), device)


def _largest_over_ranks(tensor: torch.Tensor, device: torch.device) -> Any:
    tensor = tensor.to(device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def _plan(trainer: Trainer) -> str | None:
    return str(trainer.wrapper.plan) if trainer.contender.kind == "gradhooks" else None
