"""Builds and loads the library in ops/, which the timed mode needs. It depends on torch's release."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

_SOURCES = Path(__file__).parents[2] / "ops"


def watch_ops():
    files, home = sorted(_SOURCES.iterdir()), Path(torch.__file__).parent
    digest = hashlib.sha256(b"".join([torch.__version__.encode(), *map(Path.read_bytes, files)])).hexdigest()
    library = Path(os.environ["CUDASIM_BUILD"], f"ops-{digest[:12]}.so")
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one rank builds it for all
        if not library.exists():
            unit = "".join(f'#include "{file}"\n' for file in files if file.suffix == ".cpp")
            options = [
                "-std=c++20",
                "-O2",
                "-DNDEBUG",
                "-Wall",
                "-shared",
                "-fPIC",
                "-isystem",
                home / "include",
            ]
            draft, linked = library.with_suffix(".draft"), [f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"]
            subprocess.run(
                ["g++", *options, "-x", "c++", "-", *linked, "-o", draft], input=unit.encode(), check=True
            )
            draft.replace(library)
    ctypes.CDLL(str(library))
