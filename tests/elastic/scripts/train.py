"""An elastic loop in float64, which notes what each process does in FOLDER. Run alone, it is undisturbed.

Each process appends a line of JSON for each event to `<name>.log`. `--at STEP:RANK:ACTION` makes that rank do
something once, at that step. While the file `hold` exists, the loop is slow, so that it does not end early.
"""

import argparse
import gc
import json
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

SIZE, BATCH = 98, 12  # so an epoch's last batch has two samples


def make_data():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SIZE, 6, generator=generator, dtype=torch.float64)
    return TensorDataset(torch.arange(SIZE), x, x.sum(dim=1, keepdim=True).sin())


def make_model(device):
    net = nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 1)).to(device, torch.float64)
    optimizer = torch.optim.Adam(net.parameters(), 3e-4, eps=1e-3)
    return net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--at", action="append", default=[])
    parser.add_argument("--pace", type=float, default=0.05)
    parser.add_argument("--gauges", action="store_true")
    parser.add_argument("--bad-joiners", action="store_true")
    args = parser.parse_args()
    name, folder = uuid.uuid4().hex[:8], args.folder
    log = (folder / f"{name}.log").open("a", buffering=1)

    def note(event, **fields):
        place = {"name": name, "pid": os.getpid(), "host": socket.gethostname(), "time": time.time()}
        log.write(json.dumps({"event": event, **place, **fields}) + "\n")

    def act(moment):
        for order in args.at:
            step, rank, action = order.split(":")
            is_now = (int(step), int(rank)) == (sampler.step, dist.get_rank()) and moment in ACTIONS[action][
                0
            ]
            if is_now and not (folder / order).exists():
                (folder / order).touch()
                note("acts", action=action)
                ACTIONS[action][1]()

    note("starts", pid_namespace=os.readlink("/proc/self/ns/pid"))
    if args.bad_joiners and (folder / "began").exists():
        raise OSError("this node is broken")
    device = gradhooks.init()
    torch.manual_seed(0 if not (folder / "began").exists() else os.getpid())  # a joiner's weights are its own
    net, optimizer, schedule = make_model(device)
    model, data = gradhooks.DataParallel(net), make_data()
    sampler = elastic.BatchSampler(SIZE, BATCH, args.epochs, seed=3, accumulation=args.accumulation)

    def train():
        (folder / "began").touch()
        note("enters", rank=dist.get_rank(), world=dist.get_world_size(), step=sampler.step, **gauges(args))
        seen = []
        for number, (ids, x, y) in enumerate(
            DataLoader(data, batch_sampler=sampler, num_workers=args.workers), 1
        ):
            act("before")
            seen += ids.tolist()
            loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
            model.weighted(loss, len(y)).backward()
            if number % args.accumulation:
                continue
            optimizer.step()
            note("steps", step=sampler.step, rank=dist.get_rank(), world=dist.get_world_size(), seen=seen)
            seen = []
            act("after")
            total = torch.ones((), device=device)
            dist.all_reduce(total)  # a loss here leaves the schedule a step behind
            assert total.item() == dist.get_world_size()
            schedule.step()
            optimizer.zero_grad()
            time.sleep(args.pace if (folder / "hold").exists() else 0)
        return sampler.step

    steps = elastic.run(train, model=model, optimizer=optimizer, schedule=schedule, sampler=sampler)
    torch.save(net.cpu().state_dict(), folder / f"weights-{dist.get_rank()}.pt")
    note("ends", steps=steps, rank=dist.get_rank())
    dist.destroy_process_group()


def gauges(args):
    if not args.gauges:
        return {}
    gc.collect()
    process = psutil.Process()
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "rss": process.memory_info().rss,
    }


def _raise(error):
    raise error


ACTIONS = {
    "kill": (["before"], lambda: signal.raise_signal(signal.SIGKILL)),
    "kill_after_step": (["after"], lambda: signal.raise_signal(signal.SIGKILL)),
    "freeze": (["before"], lambda: signal.raise_signal(signal.SIGSTOP)),
    "hang": (["before"], lambda: time.sleep(1000)),
    "hang_after_step": (["after"], lambda: time.sleep(1000)),
    "raise": (["before"], lambda: _raise(ValueError("a bad batch"))),
    "mismatch": (["before"], lambda: torch.ones(2) @ torch.ones(3)),
    "exit": (["before"], lambda: _raise(SystemExit(7))),
}

if __name__ == "__main__":
    main()
