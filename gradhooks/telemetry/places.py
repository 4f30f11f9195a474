"""What a thread is busy with, read from its stack."""

import os
import sysconfig
from collections.abc import Iterator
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


class Place(NamedTuple):
    kind: str  # data_loader, compiling, checkpoint, model, or line if it is none of those
    line: str  # of the user's code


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
