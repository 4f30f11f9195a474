"""What a thread is busy with, read from its stack."""

import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]) + os.sep,
    str(Path(__file__).parents[2] / "launch" / "entry.py"),  # in a checkout
    "<frozen ",  # as runpy and importlib are
)
# By a part of a file's path. Of those on a stack, the first here counts.
_KINDS = {
    "/torch/utils/data/": "data_loader",
    "/torch/_dynamo/convert_frame.py": "compiling",
    "/torch/serialization.py": "checkpoint",
    "/torch/distributed/checkpoint/": "checkpoint",
    "/safetensors/": "checkpoint",
    "/torch/nn/modules/module.py": "model",
    "/torch/nn/utils/": "model",
    "/torch/amp/": "model",
    "/torch/optim/": "model",
}
_looking = threading.Lock()
# Or a data loader's worker might start in mid-look, and never collect garbage.
os.register_at_fork(
    before=_looking.acquire, after_in_parent=_looking.release, after_in_child=_looking.release
)


class Place(NamedTuple):
    kind: str  # data_loader, compiling, checkpoint, model, or line if it is none of those
    line: str  # of the user's code


@contextmanager
def stack_of(thread: int) -> Iterator[FrameType | None]:
    """Another thread's innermost frame, which may be read inside the block only.

    Python 3.11 can collect garbage while it makes a frame's object, and a collection lets other threads run.
    One of them may then wait for ever for the interpreter's list of threads (CPython issue 106883), or leave
    the frame that is half made. So the collector is off meanwhile.
    """
    with _looking:
        if pauses := sys.version_info < (3, 12) and gc.isenabled():
            gc.disable()
        try:
            yield sys._current_frames().get(thread)
        finally:
            if pauses:
                gc.enable()


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def users_line(innermost: FrameType | None) -> str:
    frame = next((each for each in frames(innermost) if not is_library(each)), None)
    if frame is None:
        return "library code"
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def place_of(innermost: FrameType | None) -> Place:
    files = "\n".join(frame.f_code.co_filename for frame in frames(innermost))
    kind = next((kind for part, kind in _KINDS.items() if part in files), "line")
    return Place(kind, users_line(innermost)[-200:])
