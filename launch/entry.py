"""Runs `script args` or `-m module args` as `python` does, and records an error in torchelastic's file.

It runs by its path, so the script finds a process as good as new. The first argument is "watch" or "plain".
Watching starts only once the script has imported torch, since a script may set torch's variables before that.
"""

import os
import runpy
import sys
from types import ModuleType


def start_watching() -> None:
    try:
        import gradhooks

        gradhooks.watch()
    except Exception as error:
        print(f"gradhooks: watching is off after {type(error).__name__}: {error}", file=sys.stderr)


is_watched = sys.argv[1] == "watch"
del sys.argv[:2]
if not sys.flags.safe_path:
    sys.path[0] = os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))
if is_watched:
    from gradhooks._torch.on_import import after_torch_is_imported

    after_torch_is_imported(start_watching)
try:
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif sys.argv[0].endswith((".pyc", ".pyz", ".zip")):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:  # unlike runpy's, this `__main__` knows its absolute path, and lasts until the process ends
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = os.path.abspath(sys.argv[0])
        with open(main.__file__, "rb") as source:
            code = compile(source.read(), main.__file__, "exec")
        exec(code, vars(main))
except BaseException as error:
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # less this file's frame
    if "torch" in sys.modules and (error.__context__ or not isinstance(error, SystemExit)):
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        get_error_handler().record_exception(error)
    raise
