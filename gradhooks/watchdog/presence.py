"""What ranks tell each other through the store, on a connection that nothing else uses.

A healthy job only reads two keys now and then. A rank that has waited for long asks for everyone's state;
a rank that leaves, or finds a fault, adds a line to the news.
"""

import json
import os
import socket
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]) + os.sep,
)


def machine_id() -> str:
    """The same for processes that share a clock."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def host_id() -> str:
    """The same for processes that can see each other's memory, with no network link between them."""
    parts = [machine_id(), os.environ.get("GRADHOOKS_HOST_ID", "")]
    with suppress(OSError):
        parts += [os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net")]
    return " ".join(parts)


def process_is_gone(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError:
        return os.path.exists("/proc/self")


def locate(thread: int, group: dist.ProcessGroup | None) -> tuple[str, str | None]:
    """The line of the user's code that a thread is on, and the collective on `group` that it is inside."""
    frame: FrameType | None = sys._current_frames().get(thread)
    collective = None
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        code = frame.f_code
        if code.co_filename.endswith("distributed_c10d.py") and "group" in code.co_varnames:
            on_ours = (frame.f_locals.get("group") or dist.group.WORLD) is group
            collective = code.co_name if on_ours else None
        frame = frame.f_back
    if frame is None:
        return "library code", collective
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}", collective


class Presence:
    def __init__(self, store: Any, rank: int, world: int) -> None:
        self._store, self._rank, self._world = store.clone(), rank, world
        self._asked = b""
        self._known: list[int] = []
        for key in ("news", "asked"):
            self._store.append(key, "\n")

    def poll(self) -> tuple[list[dict[str, Any]], bool]:
        """All the news, and whether a rank has asked for states since the last call."""
        news, asked = self._store.multi_get(["news", "asked"])
        wanted, self._asked = asked != self._asked, asked
        return [json.loads(line) for line in news.splitlines() if line], wanted

    def announce(self, **item: object) -> None:
        self._store.append("news", json.dumps({"rank": self._rank, **item}) + "\n")

    def publish(self, state: dict[str, Any]) -> None:
        self._store.set(f"state/{self._rank}", json.dumps(state))

    def ask(self) -> dict[int, dict[str, Any]]:
        """Ask for fresh states, and return the latest of each rank that has ever given one."""
        self._store.set("asked", os.urandom(8).hex())
        if len(self._known) < self._world:
            self._known = [rank for rank in range(self._world) if self._store.check([f"state/{rank}"])]
        states = self._store.multi_get([f"state/{rank}" for rank in self._known])
        return {rank: json.loads(state) for rank, state in zip(self._known, states, strict=True)}
