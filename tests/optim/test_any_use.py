"""A seeded property test: whatever a loop reads or edits, on any ranks, a sharded job acts as one process.

If some ranks make an edit that the others do not, the job must raise, unless the edit has no effect.
GRADHOOKS_TEST_SEEDS=0:3000 runs more seeds.
"""

import copy
import os
import random
import warnings
from contextlib import nullcontext
from functools import partial

import torch

import gradhooks
from tests.optim import uses
from tests.optim.support import assert_same, batch, make_net

OPTIMIZERS = [
    partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    partial(torch.optim.Adam, lr=0.01, eps=1e-3, foreach=True, amsgrad=True),
    partial(torch.optim.Adam, lr=0.01, eps=1e-3, fused=True),
    # With foreach, torch would use `.grad` as scratch memory, which a sharded step does not show.
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=False),
    partial(torch.optim.Adafactor, lr=0.01, eps=(1e-6, 1e-3)),
]


class Loop:
    """Every rank draws the same, and applies it to its wrapped model and to a plain one."""

    def __init__(self, rank, world, device, seed):
        self.rank, self.world, self.device, self.rng = rank, world, device, random.Random(seed)
        kind, net = self.rng.choice(OPTIMIZERS), make_net(device)
        self.sides = [uses.Side(each, lambda n: kind(n.parameters())) for each in (net, copy.deepcopy(net))]
        config = {
            "optimizer": {"shard": True, "overlap": self.rng.random() < 0.7},
            "strategy": {"name": "size", "bucket_size": self.rng.choice(["1KiB", "4KiB", "1MiB"])},
        }
        self.model = gradhooks.DataParallel(net, config=config)
        self.may_differ = self.rng.random() < 0.4  # some ranks may make an edit alone
        self.has_differed, self.batches, self.log = False, 0, []

    def run(self):
        activity = self.rng.choice([0.5, 1, 3])
        for _ in range(self.rng.randint(3, 8)):
            for synchronised in self.rng.choice([[True]] * 4 + [[False, True], [True, True]]):
                self.backward(synchronised)
            self.act(activity)
            for side in self.sides:
                side.optimizer.step()
            self.log.append("step")
            self.act(activity)
            set_to_none = self.rng.random() < 0.7
            for side in self.sides:
                side.optimizer.zero_grad(set_to_none)
            self.log.append(f"zero_grad({set_to_none})")
            # What one rank does to a gradient before a backward is averaged, which one process cannot show.
            self.act(activity / 3, alone=set_to_none)
        self.backward(synchronised=True)
        for side in self.sides:
            side.optimizer.step()
        self.model.check_weights()
        assert_same(*(list(side.net.parameters()) for side in self.sides), tolerance=1e-7)

    def backward(self, synchronised):
        spare, self.batches = self.rng.random() < 0.5, self.batches + 1
        self.log.append(f"backward({synchronised})")
        with nullcontext() if synchronised else self.model.no_sync():
            self.model(batch(self.batches, self.rank, self.device), spare).backward()
        for rank in range(self.world):
            (self.sides[1].net(batch(self.batches, rank, self.device), spare) / self.world).backward()

    def act(self, activity, alone=True):
        while self.rng.random() < activity / (1 + activity):
            self.draw(alone and self.may_differ)

    def draw(self, may_differ):
        rng, everyone = self.rng, range(self.world)
        some = rng.choice([everyone, rng.sample(everyone, rng.randint(1, self.world - 1))])
        number, pick = rng.randrange(len(list(self.sides[0].net.parameters()))), rng.random()
        target = rng.choice(["gradient", "gradient", "state", "state", "weight", "kept"])
        kind = rng.choice(
            ["read"] * 4 + ["write"] * 3 + ["keep", "whole read", "whole write", "new optimizer"]
        )
        use = rng.choice(
            {
                "read": uses.READS,
                "write": uses.WRITES,
                "keep": [lambda t: t, torch.Tensor.detach, lambda t: t.data.unsqueeze(0)],
                "whole read": uses.WHOLE_READS,
                "whole write": uses.WHOLE_WRITES,
                "new optimizer": uses.COLLECTIVE_WRITES,
            }[kind]
        )
        if kind == "new optimizer" or ("write" in kind and not may_differ):
            some = everyone
        if (
            kind == "new optimizer"
            and self.has_differed
            and "new optimizer" in "".join(self.log).rpartition("step")[2]
        ):
            return  # a checkpoint of different checkpoints has a share of each, and is the same on all ranks
        if kind == "write" and target == "kept":  # ranks have kept different tensors
            return
        self.has_differed |= "write" in kind and some is not everyone
        line = use.__code__.co_firstlineno if hasattr(use, "__code__") else use
        self.log.append(f"{kind} {target} {number} on {list(some)}, line {line}")
        if self.rank in some:
            seen = [self.apply(side, kind, use, target, number, pick) for side in self.sides]
            if "read" in kind and not self.has_differed:
                assert_same(*seen, tolerance=1e-7)

    @torch.no_grad()
    def apply(self, side, kind, use, target, number, pick):
        parameter = list(side.net.parameters())[number]
        if kind not in ("read", "write", "keep"):
            return use(side, parameter)
        entry = side.optimizer.state.get(parameter, {})
        # A second moment must stay positive, and a count whole.
        keys = [
            key for key in sorted(entry) if kind != "write" or key in ("exp_avg", "momentum_buffer", "slow")
        ]
        choices = {
            "gradient": [parameter.grad],
            "state": [entry[key] for key in keys],
            "weight": [parameter],
            "kept": list(side.kept.values()),
        }[target]
        tensor = choices[int(pick * len(choices))] if choices else None
        if tensor is None:
            return None
        if kind == "keep":
            side.kept[len(side.kept) % 3] = use(tensor)
            return None
        return use(tensor)


def run_seeds(rank, world, device, seeds):
    warnings.simplefilter("ignore")
    refused = 0
    for seed in seeds:
        loop = Loop(rank, world, device, seed)
        try:
            loop.run()
        except (gradhooks.DriftError, gradhooks.MismatchError):
            refused += 1
            assert loop.has_differed, (seed, loop.log)
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}", *loop.log]))
            raise
    return refused


def test_any_reads_and_edits_give_what_one_process_gives_or_an_error(run_on, device):
    first, last = map(
        int, os.environ.get("GRADHOOKS_TEST_SEEDS", "0:40" if device == "cpu" else "0:8").split(":")
    )
    for world in (2, 3):
        seeds = range(first + world % 2, last, 2)
        refused = run_on(world, run_seeds, seeds, timeout=100 + 10 * len(seeds))
        assert len(set(refused)) == 1 and refused[0] < len(seeds)
