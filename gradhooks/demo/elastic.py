"""The demo as an elastic job, in which rank 0 kills itself in mid-run. For `gradhooks run --nnodes 1:2`."""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import gradhooks
from gradhooks import elastic
from gradhooks.comm.startup import nccl_as_own_host
from gradhooks.demo import data
from gradhooks.demo.model import LanguageModel, loss
from gradhooks.demo.train import BATCH, PRINT_EVERY, make_optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    if os.environ.get("NCCL_SOCKET_IFNAME") == "lo":  # the nodes are on one machine, and may share its GPU
        os.environ.update(nccl_as_own_host(f"gradhooks-{os.getpid()}"))
    device = gradhooks.init()
    is_victim = dist.get_rank() == 0 and dist.get_world_size() > 1  # its replacement starts alone

    torch.manual_seed(0)
    net = LanguageModel().to(device)
    model = gradhooks.DataParallel(net)
    optimizer, schedule = make_optimizer(model, steps)
    passages = next(data.batches(data.load_text(), 2 * BATCH * min(steps, 1000), net.context, seed=0))
    dataset = TensorDataset(*passages)
    sampler = elastic.BatchSampler(len(dataset), 2 * BATCH, epochs=-(-steps // 1000))

    def train() -> None:
        for tokens, targets in DataLoader(dataset, batch_sampler=sampler):
            if sampler.step == steps:
                return
            if is_victim and sampler.step == steps // 3:
                print(f"killing this process at step {sampler.step}", flush=True)
                signal.raise_signal(signal.SIGKILL)
            optimizer.zero_grad()
            value = loss(model(tokens.to(device)), targets.to(device))
            model.weighted(value, len(tokens)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if dist.get_rank() == 0 and (sampler.step in (1, steps) or sampler.step % PRINT_EVERY == 0):
                progress = f"step {sampler.step:{len(str(steps))}}/{steps}  loss {value.item():.3f}"
                print(f"{progress}  ranks {dist.get_world_size()}", flush=True)

    elastic.run(train, model=model, optimizer=optimizer, schedule=schedule, sampler=sampler)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
