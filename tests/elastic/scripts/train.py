"""An elastic loop in float64, which notes what each process does in FOLDER.

Each process appends a line of JSON for each event to `<name>.log`. `--at STEP:RANK:ACTION` makes that rank do
something once, at that step. While the file `hold` exists, the loop is slow, and runs on past `--epochs`.
With `--validate`, batches are balanced, and each epoch ends with a validation, a checkpoint and a schedule.
"""

import argparse
import gc
import json
import math
import os
import signal
import socket
import time
import uuid
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradhooks
from gradhooks import elastic
from gradhooks.comm.stream import Channel
from gradhooks.data import EvalSampler
from gradhooks.replica.group import GroupReducer

SIZE, BATCH = 98, 12  # so an epoch's last batch has two samples
OVERFLOWS = 5  # with --scaler, this sample's gradient is infinite
HELD_OUT = 3  # samples, so one of four ranks gets none
SHRINK = 0.999  # the factor by which the end of each epoch scales a weight


def make_data():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SIZE, 6, generator=generator, dtype=torch.float64)
    return TensorDataset(torch.arange(SIZE), x, x.sum(dim=1, keepdim=True).sin())


def make_model(device, dtype=torch.float64, norm=None):
    net = nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 1))
    if norm:
        net.insert(1, norm(200))
    optimizer = torch.optim.Adam(net.to(device, dtype).parameters(), 3e-4, eps=1e-3)
    return net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def make_epoch_schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)


class Tally:
    """State that would be wrong if any part of the loop took effect twice, or never."""

    def __init__(self):
        self.epochs_begun, self.batches, self.steps, self.metrics = 0, torch.tensor(0), 0, []

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float64)
    parser.add_argument("--norm", type=lambda name: getattr(nn, name))
    parser.add_argument("--at", action="append", default=[])
    parser.add_argument("--pace", type=float, default=0.03)
    for flag in (
        "--gauges",
        "--bad-joiners",
        "--scaler",
        "--checkpoint",
        "--leave-to-a-newcomer",
        "--side-group",
        "--validate",
    ):
        parser.add_argument(flag, action="store_true")
    return parser.parse_args()


def main():
    args = parse()
    name, folder = uuid.uuid4().hex[:8], args.folder
    log = (folder / f"{name}.log").open("a", buffering=1)

    def note(event, **fields):
        place = {"name": name, "pid": os.getpid(), "host": socket.gethostname(), "time": time.time()}
        log.write(json.dumps({"event": event, **place, **fields}) + "\n")

    def place():
        return {"rank": dist.get_rank(), "world": dist.get_world_size(), "step": sampler.step}

    def act(now):
        for order in args.at:
            step, rank, action = order.split(":")
            moment, do = ACTIONS[action]
            is_now = (int(step), int(rank), moment) == (sampler.step, dist.get_rank(), now)
            if is_now and not (folder / order).exists():
                (folder / order).touch()
                note("acts", action=action)
                do()

    def reach(moment):
        """While a file has the moment's name, the rank stays here, so that a test can strike."""
        act(moment)
        if not (folder / moment).exists():
            return
        note(moment, **place())
        while (folder / moment).exists():
            time.sleep(0.01)

    note("starts")
    is_late = (folder / "began").exists()
    if args.bad_joiners and is_late:
        raise OSError("this node is broken")
    device = gradhooks.init()
    torch.manual_seed(os.getpid() if is_late else 0)  # so a rank that joins has wrong weights of its own
    net, optimizer, schedule = make_model(device, args.dtype, args.norm)
    model, data = gradhooks.DataParallel(net), make_data()
    net[-1].weight.register_hook(lambda _: act("in backward"))
    net[0].weight.register_hook(lambda _: note("reaches the first layer", step=sampler.step))
    scaler = torch.amp.GradScaler(device.type, enabled=args.scaler)
    most = 10_000 if (folder / "held").exists() else args.epochs
    options = {"accumulation": args.accumulation, "drop_last": args.norm}
    options |= {"lengths": [1 + n**2 % 37 for n in range(SIZE)], "padded": True} if args.validate else {}
    sampler, tally = elastic.BatchSampler(SIZE, BATCH, most, 3, **options), Tally()
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "sampler": sampler,
        "scaler": scaler,
    }
    if args.validate:
        state |= {"tally": tally, "epoch_schedule": make_epoch_schedule(optimizer)}
    if (folder / "checkpoint.pt").exists():
        for key, saved in torch.load(folder / "checkpoint.pt").items():
            state[key].load_state_dict(saved)

    def train():
        (folder / "began").touch()
        note("enters", **place(), device=device.type, modes=[net.training, net[-1].training], **gauges(args))
        if args.side_group:
            SIDE_GROUPS[:] = [dist.new_group()]
            dist.all_reduce(torch.ones(1, device=device), group=SIDE_GROUPS[-1])
        if not args.validate:
            take_steps()
            return sampler.epoch
        for epoch in sampler.each_epoch():
            tally.epochs_begun += 1
            take_steps()
            if not end_epoch() and epoch + 1 >= args.epochs:
                break
        return len(tally.metrics)

    def end_epoch():
        """Returns whether the job is held."""
        model.eval()
        sums = torch.tensor([0.0, (folder / "hold").exists()], dtype=torch.float64, device=device)
        with torch.no_grad():
            net[0].bias.mul_(SHRINK)
            for _, x, y in DataLoader(data, 2, sampler=EvalSampler(HELD_OUT)):
                sums[0] += (model(x.to(device)) - y.to(device)).square().sum()
        reach("in validation")
        dist.all_reduce(sums)
        model.train()
        tally.metrics.append(sums[0].item() / HELD_OUT)
        state["epoch_schedule"].step()
        if dist.get_rank() == 0:
            with (folder / f"{name}.partial").open("w") as file:
                reach("while saving")
                json.dump(tally.metrics, file)
            (folder / f"{name}.partial").replace(folder / f"epoch-{sampler.epoch}.json")
        return bool(sums[1])

    def take_steps():
        workers = {"num_workers": args.workers, "multiprocessing_context": "fork"} if args.workers else {}
        seen, per_epoch = [], sampler.steps_per_epoch
        for number, (ids, x, y) in enumerate(DataLoader(data, batch_sampler=sampler, **workers), 1):
            tally.batches += 1
            act("before")
            seen += ids.tolist()
            loss = nn.functional.mse_loss(model(x.to(device, args.dtype)), y.to(device, args.dtype))
            loss = loss * (math.inf if args.scaler and OVERFLOWS in ids else 1)
            scaler.scale(model.weighted(loss, len(y))).backward()
            if number % args.accumulation:
                continue
            scaler.step(optimizer)
            scaler.update()
            tally.steps += 1
            note("steps", **place(), seen=seen)
            seen = []
            model.eval()  # as for an evaluation, in which a rank may be lost
            act("after")
            if args.leave_to_a_newcomer and dist.get_world_size() > 1 and not is_late:
                signal.raise_signal(signal.SIGKILL)
            counts = torch.tensor([1.0, (folder / "hold").exists()], device=device)
            dist.all_reduce(counts)  # a loss here leaves the schedule a step behind
            ranks, holding = counts.tolist()
            assert ranks == dist.get_world_size()
            model.train()
            net[-1].train(sampler.step < 3)  # a lasting change, as when BatchNorm is frozen
            schedule.step()
            optimizer.zero_grad()
            if args.checkpoint and dist.get_rank() == 0 and sampler.step % 5 == 0:
                torch.save({key: each.state_dict() for key, each in state.items()}, folder / "partial.pt")
                (folder / "partial.pt").replace(folder / "checkpoint.pt")
            if holding:
                time.sleep(args.pace)
            elif not args.validate and sampler.step % per_epoch == 0 and sampler.epoch >= args.epochs:
                break

    note("is ready")
    os.nice(3)  # processes that are still starting go first
    epochs = elastic.run(train, **state)
    torch.save(net.cpu().state_dict(), folder / f"weights-{name}.pt")
    counts = [tally.epochs_begun, tally.batches.item() / args.accumulation, tally.steps]
    rate = optimizer.param_groups[0]["lr"]
    note("ends", **place(), epochs=epochs, counts=counts, metrics=tally.metrics, rate=rate)
    dist.destroy_process_group()


def gauges(args):
    if not args.gauges:
        return {}
    process = psutil.Process()
    found = {"threads": process.num_threads(), "descriptors": process.num_fds()}
    found["device_bytes"] = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
    return found | {"rss": process.memory_info().rss, "objects": _count_objects()}


def _count_objects():
    """`gc.get_objects()` would build a list, whose freed megabytes stay in the resident set."""
    gc.freeze()
    count = gc.get_freeze_count()
    gc.unfreeze()
    return count


def _raise(error):
    raise error


class DyingStore(dist.Store):
    """Kills its process once Gloo has published an address, and before it connects to any."""

    def __init__(self, store):
        super().__init__()
        self._store = store

    def set(self, key, value):
        self._store.set(key, value)
        self._store.num_keys()  # an answer, so the key has arrived
        signal.raise_signal(signal.SIGKILL)


def _die_in_the_next_connect():
    connect = dist.init_process_group
    dist.init_process_group = lambda *words, store, **rest: connect(*words, store=DyingStore(store), **rest)


def _die_once_awaited():
    while not any(parse().folder.glob("*await_a_loss*")):
        time.sleep(0.01)
    signal.raise_signal(signal.SIGKILL)


def _die_once_a_collective_waits():
    while not any(parse().folder.glob("*start_a_collective")):
        time.sleep(0.01)
    time.sleep(1)  # the peer launches its buckets meanwhile
    signal.raise_signal(signal.SIGKILL)


def _await_a_loss():
    waits = GroupReducer.find(dist.group.WORLD).comm.waits
    while waits.fault is None:
        time.sleep(0.01)


def _start_a_collective_that_never_ends():
    """On a group of its own, which the ranks that do not call this never use."""
    dist.all_reduce(torch.ones(1, device="cuda"), group=SIDE_GROUPS[-1], async_op=True)


SIDE_GROUPS = []


def _die_in_a_probe():
    """After a profiled step the ranks time a small all-reduce. The peers are then left inside it."""
    submit = Channel.submit

    def submit_or_die(channel, job, label, *args, **kwargs):
        if label == "a latency probe":
            signal.raise_signal(signal.SIGKILL)
        return submit(channel, job, label, *args, **kwargs)

    Channel.submit = submit_or_die


ACTIONS = {
    "kill_in_a_probe": ("before", _die_in_a_probe),
    "start_a_collective": ("before", _start_a_collective_that_never_ends),
    "await_a_loss_in_backward": ("in backward", _await_a_loss),
    "kill_while_connecting": ("before", _die_in_the_next_connect),
    "kill": ("before", lambda: signal.raise_signal(signal.SIGKILL)),
    "kill_in_backward": ("in backward", lambda: signal.raise_signal(signal.SIGKILL)),
    "kill_when_awaited": ("in backward", _die_once_awaited),
    "kill_when_collective_waits": ("before", _die_once_a_collective_waits),
    "kill_after_step": ("after", lambda: signal.raise_signal(signal.SIGKILL)),
    "kill_in_validation": ("in validation", lambda: signal.raise_signal(signal.SIGKILL)),
    "kill_while_saving": ("while saving", lambda: signal.raise_signal(signal.SIGKILL)),
    "freeze": ("before", lambda: signal.raise_signal(signal.SIGSTOP)),
    "freeze_after_step": ("after", lambda: signal.raise_signal(signal.SIGSTOP)),
    "hang": ("before", lambda: time.sleep(1000)),
    "hang_after_step": ("after", lambda: time.sleep(1000)),
    "raise": ("before", lambda: _raise(ValueError("a bad batch"))),
    "raise_in_backward": ("in backward", lambda: _raise(ValueError("a bad batch"))),
    "mismatch": ("before", lambda: torch.ones(2) @ torch.ones(3)),
    "exit": ("before", lambda: _raise(SystemExit(7))),
}

if __name__ == "__main__":
    main()
