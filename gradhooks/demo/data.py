"""Real text that needs no download: the source of Python's standard library."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from gradhooks.errors import GradhooksError


def load_text(limit: int = 4 << 20) -> torch.Tensor:
    """The library's top-level modules in order of name, as up to `limit` bytes."""
    folder = Path(sysconfig.get_path("stdlib"))
    text = bytearray(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))[:limit])
    if len(text) < min(limit, 1 << 16):
        raise GradhooksError(f"the demo trains on the standard library's source, and {folder} holds none")
    return torch.frombuffer(text, dtype=torch.uint8)


def batches(
    text: torch.Tensor, size: int, length: int, seed: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Endless random passages, each with the bytes that follow. Give each rank its own seed."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text) - length, (size, 1), generator=generator)
        passages = text[starts + torch.arange(length + 1)].long()
        yield passages[:, :-1], passages[:, 1:]
