"""A small job on real ranks, with a trouble planted in it. benchmarks/report_accuracy.py runs these too."""

import gc
import io
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from gradhooks.bench import link
from tests.observe.support import after_backward, observed


class Truth(NamedTuple):
    cause: str
    ranks: tuple = ()
    phase: str | None = None
    doing: str | None = None


TROUBLES = {
    "none": Truth("healthy"),
    "slow loader": Truth("input", (), "before_forward", "data_loader"),
    "loader stalls": Truth("input", (), "before_forward", "data_loader"),
    "slow loader, accumulating": Truth("input", (), "before_forward", "data_loader"),
    "each rank pauses": Truth("pauses", (), "forward", "model"),
    "each rank pauses, then a barrier": Truth("pauses", (), "before_forward", "line"),
    "each rank collects garbage": Truth("pauses", (), "before_forward", "gc"),
    "all ranks save": Truth("pauses", (), "before_forward", "checkpoint"),
    "one rank pauses": Truth("late_rank", (1,), "backward", "line"),
    "one rank saves, then a barrier": Truth("late_rank", (0,), "before_forward", "checkpoint"),
    "slow rank": Truth("late_rank", (1,), "forward"),
    "slow optimizer, then an all-reduce": Truth("late_rank", (1,), "optimizer"),
    "uneven lengths": Truth("uneven"),
    "NaN input": Truth("nonfinite", (1,)),
    "slow link": Truth("communication"),
    "validation": Truth("healthy"),
    "validation on one rank": Truth("healthy"),
    "passes without gradients": Truth("healthy"),
}
NAN_STEP = 12


class Net(nn.Module):
    def __init__(self, at, width):
        super().__init__()
        self.first, self.last, self.at = nn.Linear(16, width), nn.Linear(width, 1), at
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        hidden = self.first(x) * self.scale
        self.at("forward")
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.at("backward"))
        return self.last(hidden)


class Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters, at):
        super().__init__(parameters, {})
        self.at = at

    @torch.no_grad()
    def step(self):
        self.at("optimizer")
        for parameter in self.param_groups[0]["params"]:
            parameter -= 1e-4 * parameter.grad


class Batches:
    def __init__(self, at):
        self.at = at

    def __len__(self):
        return 10**6

    def __getitem__(self, _):
        self.at("loader")
        return torch.ones(16)


class SlowToSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return int, ()


class Garbage:
    """Takes the collector a while."""

    def __init__(self, seconds):
        self.seconds, self.cycle = seconds, self

    def __del__(self):
        time.sleep(self.seconds)


def train(rank, world, device, folder, trouble, unit=0.03, steps=36, work=time.sleep, kind="gradhooks"):
    """Forward and backward take `work(unit)` each. `kind` says what wraps the model.

    Returns our wrapper's `stats()`, the mean step's ms by the clock, and each step's seconds: all of
    them, and those that were planted here.
    """
    chance, step = random.Random(rank), 0
    ends, planted = [], [0.0] * (steps + 1)

    def delay(where):
        my_turn = step % (2 * world + 1) == 2 * rank
        pauses = {
            "slow loader": ("loader", 4),
            "slow loader, accumulating": ("loader", 2),
            "loader stalls": ("loader", 6 * my_turn),
            "each rank pauses": ("forward", 5 * my_turn),
            "each rank pauses, then a barrier": ("loop", 5 * my_turn),
            "each rank collects garbage": ("collector", 5 * my_turn),
            "all ranks save": ("save", 8 * (step % 6 == 5)),
            "one rank pauses": ("backward", 5 * (rank == 1 and step % 4 == 3)),
            "one rank saves, then a barrier": ("save", 5 * (rank == 0 and step % 4 == 3)),
            "validation": ("save", 0.5 * (step % 24 == 23)),
            "slow rank": ("forward", 1.5 * (rank == 1)),
            "slow optimizer, then an all-reduce": ("optimizer", 1.5 * (rank == 1)),
        }
        place, units = pauses.get(trouble, (None, 0))
        seconds = unit * units * (place == where)
        planted[len(ends)] += seconds
        return seconds

    def at(where):
        if where in ("forward", "backward"):
            planted[len(ends)] += unit * length
            work(unit * length)
        if seconds := delay(where):
            time.sleep(seconds)

    net = Net(at, width=4096 if trouble == "slow link" else 16)
    with observed(net, kind, device, folder) as model:
        optimizer, batches = Optimizer(model.parameters(), at), iter(DataLoader(Batches(at)))
        lengths = [0.2 + 1.6 * n / (steps - 1) for n in range(steps)]
        chance.shuffle(lengths)
        for step in range(steps):
            length = lengths[step] if trouble == "uneven lengths" else 1
            at("loop")
            if seconds := delay("save"):
                torch.save(SlowToSave(seconds), io.BytesIO())
            if seconds := delay("collector"):
                Garbage(seconds)
                gc.collect(1)
            if "barrier" in trouble:
                dist.barrier()
            if "all-reduce" in trouble:
                dist.all_reduce(torch.ones(1, device=device))
            if "validation" in trouble and step % 8 == 7 and (rank == 0 or "one rank" not in trouble):
                with torch.no_grad():
                    for _ in range(8):
                        getattr(model, "module", model)(next(batches).to(device))
            if trouble == "passes without gradients":
                with torch.no_grad():
                    for _ in range(3):
                        model(next(batches).to(device))
            if "accumulating" in trouble:
                length = 0.5
                with model.no_sync() if hasattr(model, "no_sync") else nullcontext():
                    model(next(batches).to(device)).sum().backward()
            factor = math.nan if (trouble, rank, step) == ("NaN input", 1, NAN_STEP) else 1.0
            model(next(batches).to(device) * factor).sum().backward()
            after_backward(model)
            ends.append(time.perf_counter())
            optimizer.step()
            optimizer.zero_grad()
    times = [(ends[n] - ends[n - 1], planted[n]) for n in range(2, steps)]
    stats = model.stats() if kind == "gradhooks" else None
    return stats, (ends[-1] - ends[1]) * 1000 / (steps - 2), times


def noise(results):
    """The seconds that a busy machine added to a mean step, by the script's own clock."""
    steps = zip(*(times for _, _, times in results), strict=True)
    extra = [min(took for took, _ in ranks) - max(planted for _, planted in ranks) for ranks in steps]
    return statistics.mean(extra) - max(min(extra), 0)


def train_over_a_slow_link(world, folder, **options):
    """Each rank's result of `train`, behind a real link of 50 Mbit/s. It needs network namespaces."""
    command = [sys.executable, "-m", __name__, str(folder), json.dumps(options)]
    with link.places(world, 50 * 10**6) as places:
        meeting = {"WORLD_SIZE": str(world), "MASTER_PORT": "29500", "RES_OPTIONS": "attempts:0"}
        ranks = [
            subprocess.Popen(
                [*place.prefix, *command],
                env=os.environ | place.env | meeting | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
                cwd=Path(__file__).parents[2],
                stdout=subprocess.PIPE,
            )
            for rank, place in enumerate(places)
        ]
        try:
            return [json.loads(each.communicate(timeout=120)[0]) for each in ranks]
        finally:
            for each in ranks:
                each.kill()


def found(data):
    """What a report's JSON says, to set beside a `Truth`."""
    if data["nonfinite"]:
        return Truth(data["cause"], tuple(data["nonfinite"]["ranks"]))
    if data["cause"] not in ("input", "pauses", "late_rank"):
        return Truth(data["cause"])
    return Truth(data["cause"], tuple(data["blame"]["ranks"]), data["blame"]["phase"], data["blame"]["doing"])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    options = json.loads(sys.argv[2])
    print(
        json.dumps(train(dist.get_rank(), dist.get_world_size(), "cpu", sys.argv[1], "slow link", **options))
    )
    dist.destroy_process_group()
