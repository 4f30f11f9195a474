"""Run folders: making one without overwriting another, and finding the one that belongs to this job."""

import hashlib
import itertools
import json
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradhooks import __version__
from gradhooks.errors import GradhooksError
from gradhooks.telemetry.records import FORMAT

MANIFEST, MEMBERSHIP = "run.json", "membership.jsonl"
DRIVER = "driver.jsonl"
_RANK_FILE = re.compile(r"rank-(0|[1-9][0-9]{0,8})\.jsonl")


class RunFolderError(GradhooksError):
    """A run folder cannot be made or read."""


def create(path: str | os.PathLike[str]) -> Path:
    """Make a run folder at `path`, or at `path-2`, `path-3`, ... if it holds a run already."""
    try:
        return next(folder for folder in _siblings(Path(path)) if claim(folder))
    except OSError as error:
        raise RunFolderError(f"cannot make the run folder {path}: {error.strerror or error}") from error


def join(path: Path, run_id: str, rank: int) -> Path:
    """The folder of this job among `path` and its siblings, made if need be.

    All ranks reach the same one with no word between them: the first to come writes the shared
    `run_id` into the manifest, and the others find it there.
    """
    if (earlier := _before_restart(path, rank)) is not None:
        return earlier
    return next(
        folder
        for folder in _siblings(path)
        if claim(folder, run_id=run_id, job=job_id())
        or _first_record(folder / MANIFEST).get("run_id") == run_id
    )


def claim(folder: Path, **fields: Any) -> bool:
    """Write the manifest, unless `folder` holds a run. Of several racing processes, one succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / MANIFEST).exists() or rank_files(folder):
        return False
    manifest = {"format": FORMAT, "gradhooks": __version__, "created": round(time.time(), 3), **fields}
    try:
        with open(folder / MANIFEST, "x", encoding="utf-8") as file:
            file.write(json.dumps(manifest) + "\n")
    except FileExistsError:
        return False
    return True


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


def rank_files(folder: Path) -> dict[int, Path]:
    """The folder's rank files, in order of rank."""
    found = (_RANK_FILE.fullmatch(name) for name in os.listdir(folder))
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def attempt() -> int:
    count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def job_id() -> str | None:
    """What a torchrun agent's restarts share, and no other job does: the agent's own log folder.

    TORCHELASTIC_RUN_ID will not do, since it is often "none" or reused.
    """
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # <logs>/attempt_N/<rank>/error.json
    if len(error_file.parents) < 3:
        return None
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{error_file.parents[2]}")).hexdigest()[:16]


def _siblings(path: Path) -> Iterator[Path]:
    yield path
    if path.name in ("", ".."):
        path = path.resolve()
    for number in itertools.count(2):
        yield path.parent / f"{path.name}-{number}"


def _before_restart(path: Path, rank: int) -> Path | None:
    """The newest folder that an earlier attempt of this job wrote to."""
    job = job_id()
    if job is None and attempt() == 0:
        return None
    for folder in reversed(list(itertools.takewhile(Path.is_dir, _siblings(path)))):
        records = (_first_record(file) for file in (folder / MANIFEST, rank_file(folder, rank)))
        if any("job" in record and record["job"] == job for record in records):
            return folder
    return None


def _first_record(file: Path) -> dict[str, Any]:
    """The file's first line, or {}. A file that a peer has only just made gets a moment to be filled."""
    deadline = time.monotonic() + 5
    try:
        while (stat := file.stat()).st_size == 0 and time.time() - stat.st_mtime < 5:
            if file.name != MANIFEST or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        with open(file, "rb") as lines:
            record = json.loads(lines.readline(1 << 16))
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
