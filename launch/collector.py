"""Carries telemetry from each node's own folder to the run folder, in whole lines."""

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

    def add(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            try:
                with (self._folder / Path(name).name).open("ab") as file:
                    file.write(data)
            except OSError as error:
                if not self._warned:
                    self._warn(f"cannot write to {self._folder} ({error.strerror}); training goes on")
                self._warned = True
