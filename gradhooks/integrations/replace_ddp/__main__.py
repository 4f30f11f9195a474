"""`python -m gradhooks.integrations.replace_ddp script.py [args]`: run a script with DDP replaced."""

import os
import runpy
import sys
from importlib.util import find_spec

from gradhooks.integrations.replace_ddp.children import Inherited

USAGE = "usage: python -m gradhooks.integrations.replace_ddp (script.py | -m module) [args]"


def main(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    command = arguments[is_module:]
    if not command or command[0].startswith("-"):
        sys.exit(USAGE)
    replacement = Inherited()
    sys.argv = command
    try:
        (_run_module if is_module else _run_script)(command[0])
    except SystemExit as stop:
        if stop.code:
            raise
    if not replacement.used and os.environ.get("RANK", "0") == "0":
        print(
            f"gradhooks: nothing was replaced: {command[0]} built no DistributedDataParallel. "
            "Frameworks build none for a single rank. On CPU, Trainer needs use_cpu=True and "
            "Accelerate needs cpu=True.",
            file=sys.stderr,
        )


def _run_script(path: str) -> None:
    if not os.path.exists(path):
        sys.exit(f"gradhooks: the script {path} does not exist")
    if not sys.flags.safe_path:  # as `python script.py` has it
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    runpy.run_path(path, run_name="__main__")


def _run_module(name: str) -> None:
    if find_spec(name.partition(".")[0]) is None:
        sys.exit(f"gradhooks: there is no module named {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
