"""Carries telemetry from each node's own folder to the run folder, in whole lines."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

READ_BYTES = 1 << 20


class Tail:
    """On a node: what the ranks have added to their files since the last look."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def read(self) -> dict[str, bytes]:
        found = {path.name: self._read(path) for path in self._folder.glob("*.jsonl")}
        return {name: data for name, data in found.items() if data}

    def _read(self, path: Path) -> bytes:
        offset = self._offsets.get(path.name, 0)
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(READ_BYTES) + file.readline()
        data = data[: data.rfind(b"\n") + 1]  # a line that is still being written waits
        self._offsets[path.name] = offset + len(data)
        return data


class Collector:
    """On the driver: appends to the run folder. A full disk warns once, and never stops the job."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._warned = False
        self._last_node: dict[str, object] = {}
        self._starts: dict[tuple[str, object], bytes] = {}

    def add(self, files: Mapping[str, bytes], node: object = None) -> None:
        """In an elastic job a rank moves between nodes, whose lines must each follow their own `start`."""
        for name, data in files.items():
            if self._last_node.get(name) != node:
                self._last_node[name], data = node, self._starts.get((name, node), b"") + data
            if starts := re.findall(rb'^{"kind": ?"start".*\n', data, re.MULTILINE):
                self._starts[name, node] = starts[-1]
            try:
                with (self._folder / Path(name).name).open("ab") as file:
                    file.write(data)
            except OSError as error:
                if not self._warned:
                    self._warn(f"cannot write to {self._folder} ({error.strerror}); training goes on")
                self._warned = True
