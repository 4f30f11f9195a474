"""A whole training job: sequences of unequal length, validation, early stopping and checkpoints.

gradhooks run --nnodes 1:2 examples/variable_lengths.py [FOLDER]

It also runs with a fixed number of ranks, under torchrun, or alone, and prints the same losses. If it is
killed and started again, it resumes from FOLDER, which all nodes must share. docs/data.md explains it.
"""

import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gradhooks
from gradhooks import data, elastic

WORDS, PADDING, PATIENCE, SAVE_EVERY = 32, -100, 2, 5


def make_sequences(count: int, seed: int) -> list[torch.Tensor]:
    """Each token is the one before it plus 1, 2 or 3, so the best possible loss is log(3)."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.empty(count).log_normal_(math.log(12), 0.9, generator=generator).clamp(2, 128).long()
    return [torch.randint(1, 4, (n,), generator=generator).cumsum(0) % WORDS for n in lengths.tolist()]


def pad(sequences: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    padded = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=PADDING)
    return padded[:, :-1].clamp(min=0), padded[:, 1:]


class EarlyStopping:
    def __init__(self) -> None:
        self.best_loss, self.best_epoch, self.has_stopped = math.inf, 0, False

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def save(contents: Any, path: Path) -> None:
    """A kill at any moment leaves the old file or the new one, because a rename is atomic."""
    if dist.get_rank() == 0:
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


folder = Path(sys.argv[1] if sys.argv[1:] else "checkpoints")
folder.mkdir(parents=True, exist_ok=True)
training, held_out = make_sequences(500, seed=0), make_sequences(101, seed=1)
tokens = [len(sequence) for sequence in training]

device = gradhooks.init()
torch.manual_seed(0)
net = nn.Sequential(nn.Embedding(WORDS, 32), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, WORDS))
model = gradhooks.DataParallel(net.to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
sampler = data.BatchSampler(len(training), global_batch_size=64, epochs=30, lengths=tokens, padded=True)
stopping = EarlyStopping()

state: dict[str, Any] = dict(
    model=model, optimizer=optimizer, schedule=schedule, sampler=sampler, stopping=stopping
)
if (folder / "latest.pt").exists():
    for name, saved in torch.load(folder / "latest.pt", map_location="cpu").items():
        state[name].load_state_dict(saved)


def save_latest() -> None:
    save({name: each.state_dict() for name, each in state.items()}, folder / "latest.pt")


@torch.no_grad()
def validate() -> float:
    """The mean loss over all held-out tokens, which is the same on every rank."""
    model.eval()
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    for x, y in DataLoader(held_out, 16, sampler=data.EvalSampler(len(held_out)), collate_fn=pad):
        sums[0] += F.cross_entropy(model(x.to(device)).mT, y.to(device), reduction="sum")
        sums[1] += (y != PADDING).sum().item()
    dist.all_reduce(sums)  # after the loop, because the ranks may have different numbers of batches
    model.train()
    return (sums[0] / sums[1]).item()


def train() -> None:
    if stopping.has_stopped:  # the checkpoint is that of a finished job
        return
    for epoch in sampler.each_epoch():
        for x, y in DataLoader(training, batch_sampler=sampler, collate_fn=pad):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)).mT, y.to(device))
            model.weighted(loss, (y != PADDING).sum()).backward()
            optimizer.step()
            if sampler.step % SAVE_EVERY == 0:
                save_latest()

        held_out_loss = validate()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: validation loss {held_out_loss:.4f}", flush=True)
        if held_out_loss < stopping.best_loss:
            stopping.best_loss, stopping.best_epoch = held_out_loss, epoch
            save(net.state_dict(), folder / "best.pt")
        stopping.has_stopped = epoch - stopping.best_epoch >= PATIENCE
        schedule.step()
        save_latest()
        if stopping.has_stopped:
            break


elastic.run(train, **state)
if dist.get_rank() == 0:
    print(f"the best was epoch {stopping.best_epoch}, with a loss of {stopping.best_loss:.4f}")
dist.destroy_process_group()
