"""What a thread is busy with, read from its stack."""

import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_OURS = (
    str(Path(__file__).parents[1]) + os.sep,
    str(Path(__file__).parents[2] / "launch" / "entry.py"),  # in a checkout
    "<frozen ",  # as runpy and importlib are
)
_PACKAGE_FOLDERS = "site-packages", "dist-packages"
# These packages only pass a collective on, so its call site is the code that called them.
_PLUMBING = {"torch", "accelerate", "fabric", "lightning_fabric", "lightning_utilities", "torchmetrics"}
# By a part of a file's path. Of those on a stack, the first here counts.
_KINDS = {
    "/torch/utils/data/": "data_loader",
    "/torch/_dynamo/convert_frame.py": "compiling",
    "/torch/serialization.py": "checkpoint",
    "/torch/distributed/checkpoint/": "checkpoint",
    "/safetensors/": "checkpoint",
    "/torch/nn/modules/module.py": "model",
    "/torch/_dynamo/eval_frame.py": "model",
    "/torch/nn/utils/": "model",
    "/torch/amp/": "model",
    "/torch/optim/": "model",
}
_looking = threading.RLock()  # a finalizer may read the stacks while this thread is about to
# Or a data loader's worker might start while the collector is off, and never collect garbage.
os.register_at_fork(
    before=_looking.acquire, after_in_parent=_looking.release, after_in_child=_looking.release
)


class Place(NamedTuple):
    kind: str  # data_loader, compiling, checkpoint, model, or line if it is none of those
    line: str  # of the user's code


@contextmanager
def stacks() -> Iterator[dict[int, FrameType]]:
    """Each thread's innermost frame, which may be read inside the block only.

    Python 3.11 can collect garbage while it makes a frame's object, and a collection lets other threads run.
    One of them may then wait for ever for the interpreter's list of threads (CPython issue 106883), or leave
    the frame that is half made. So the collector is off meanwhile.
    """
    with _looking:
        if pauses := sys.version_info < (3, 12) and gc.isenabled():
            gc.disable()
        try:
            yield sys._current_frames()
        finally:
            if pauses:
                gc.enable()


@contextmanager
def stack_of(thread: int) -> Iterator[FrameType | None]:
    with stacks() as innermost:
        yield innermost.get(thread)


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_library(frame: FrameType) -> bool:
    return _is_library(frame.f_code.co_filename)


def line_of(frame: FrameType | None) -> str:
    if frame is None:
        return "library code"
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def users_line(innermost: FrameType | None) -> str:
    return line_of(next((each for each in frames(innermost) if not is_library(each)), None))


def call_site(frame: FrameType | None) -> str:
    """The line that asked for a collective. Unlike `users_line`, it may be in a library's trainer."""
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return line_of(frame)


@cache
def _is_library(file: str) -> bool:
    is_installed = any(part in _PACKAGE_FOLDERS for part in Path(file).parts)
    return is_installed or file.startswith((*_OURS, sysconfig.get_path("stdlib") + os.sep, *_beside_torch()))


@cache
def is_plumbing(file: str) -> bool:
    """Whether the file is Python's, torch's, ours, or of a package that only passes calls on."""
    parts = Path(file).parts
    is_standard = not any(part in _PACKAGE_FOLDERS for part in parts) and not file.startswith(_beside_torch())
    return _is_library(file) and (is_standard or file.startswith(_OURS) or not _PLUMBING.isdisjoint(parts))


def _beside_torch() -> tuple[str, ...]:
    """torch may be in any folder, as after `pip install --target`, and other libraries are then there too."""
    torch, script = (getattr(sys.modules.get(name), "__file__", None) for name in ("torch", "__main__"))
    if torch is None:
        return ()
    package = Path(torch).parent
    holds_script = script is None or package.parent in Path(script).absolute().parents
    return (str(package if holds_script else package.parent) + os.sep,)


def place_of(innermost: FrameType | None) -> Place:
    files = "\n".join(frame.f_code.co_filename for frame in frames(innermost))
    kind = next((kind for part, kind in _KINDS.items() if part in files), "line")
    return Place(kind, users_line(innermost)[-200:])
