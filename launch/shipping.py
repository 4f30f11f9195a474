"""Gets the script's folder to nodes that do not see the driver's files.

Ray's `runtime_env` will not do: it uploads even to nodes that share the files, and deletes what a job writes.
"""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .spec import Launch, LaunchError, absolute

MAX_BYTES = 256 << 20
MAX_FILES = 50_000
_FILES_COMPARED = 2000
_SOURCES = (".py", ".toml", ".yaml", ".yml")
_SKIPPED_NAMES = ("__pycache__", "node_modules")
_SKIPPED_MARKS = ("pyvenv.cfg", "conda-meta", "run.json")  # environments and run folders


@dataclass(frozen=True)
class Parcel:
    """A folder's files, and where the script and the working directory lie among them."""

    archive: bytes
    cwd: str
    script: str | None  # relative to `cwd`; None for a module


def script_path(launch: Launch) -> Path | None:
    return None if launch.job.module else absolute(launch.cwd / launch.job.script)


def fingerprint(launch: Launch) -> str | None:
    """Equal on two machines that see the same working directory and sources.

    The script alone will not do: machines cloned from one disk agree on it, whatever was edited beside it.
    """
    folder, script = _folder(launch), script_path(launch)
    nearby = islice(_files(folder), _FILES_COMPARED) if folder else []
    sources = [path for path in nearby if path.suffix in _SOURCES] + ([script] if script else [])
    try:
        marks = [launch.cwd.stat().st_ino, *((path, path.stat().st_mtime_ns) for path in sources)]
    except OSError:
        return None
    return hashlib.sha256(os.fsencode(repr(marks))).hexdigest()


def pack(launch: Launch) -> Parcel:
    """Keeps the folder's place relative to the working directory, so that relative paths still hold."""
    folder, script = _folder(launch), script_path(launch)
    related = folder is None or folder.is_relative_to(launch.cwd) or launch.cwd.is_relative_to(folder)
    cwd = launch.cwd if related or folder is None else folder
    root = Path(os.path.commonpath([cwd, folder or cwd]))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, dereference=True) as archive:
        for path in _checked_files(folder) if folder else []:
            try:
                archive.add(path, str(path.relative_to(root)), recursive=False)
            except OSError as error:
                raise LaunchError(f"cannot ship {path}: {error.strerror}") from error
    entry = os.path.relpath(script, cwd) if script else None
    return Parcel(buffer.getvalue(), os.path.relpath(cwd, root), entry)


def unpack(parcel: Parcel, root: Path) -> Path:
    """Returns the ranks' working directory."""
    with tarfile.open(fileobj=io.BytesIO(parcel.archive)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(root)
    (root / parcel.cwd).mkdir(parents=True, exist_ok=True)
    return root / parcel.cwd


def snapshot(root: Path) -> dict[Path, int]:
    """When each file was written, to tell later whether the job wrote any."""
    files = (path for path in root.rglob("*") if "__pycache__" not in path.parts and not path.is_dir())
    return {path: path.lstat().st_mtime_ns for path in files}


def _folder(launch: Launch) -> Path | None:
    if launch.job.working_dir is not None:
        return absolute(launch.cwd / launch.job.working_dir)
    if script := script_path(launch):
        return script.parent
    package = launch.cwd / os.fspath(launch.job.script).partition(".")[0]
    return launch.cwd if package.is_dir() or package.with_suffix(".py").is_file() else None


def _checked_files(folder: Path) -> list[Path]:
    sizes: dict[Path, int] = {}
    total = 0
    for path in _files(folder):
        sizes[path] = path.stat().st_size
        total += sizes[path]
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            largest = max(sizes, key=sizes.__getitem__)
            raise LaunchError(
                f"{folder} is too large to ship: the limits are {MAX_BYTES >> 20} MiB and {MAX_FILES} files, "
                f"and {largest.relative_to(folder)} alone has {sizes[largest] / 2**20:.0f} MiB. "
                "Keep data and checkpoints outside the script's folder, on storage that the nodes share."
            )
    return list(sizes)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in sorted(folders) if _wanted(Path(parent, name))]
        yield from (Path(parent, name) for name in sorted(names) if os.path.isfile(Path(parent, name)))


def _wanted(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _SKIPPED_NAMES:
        return False
    loops = folder.is_symlink() and any(folder.resolve() == above.resolve() for above in folder.parents)
    return not loops and not any(os.path.exists(folder / mark) for mark in _SKIPPED_MARKS)
