"""Each connection takes a file descriptor, and a process may have only so many (`ulimit -n`)."""

import os
import resource
from contextlib import suppress

SPARE = 8
"""What must stay free beside a first Gloo backend, which also has a few descriptors of its own."""
SPARE_BESIDE_OPTIONAL = 32
"""What must stay free beside connections that only add speed, for the script's files and data loaders."""


def make_room(count: int, spare: int) -> str | None:
    """Raise the soft limit if `count` more descriptors need that. Returns the problem if they do not fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        used = len(os.listdir("/dev/fd")) - 1
    except OSError:  # the listing needs a descriptor itself
        used = soft
    needed = used + count + spare
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return None
    if hard == resource.RLIM_INFINITY or needed <= hard:
        wanted = needed + soft  # the script keeps as much room as it was started with
        with suppress(OSError, ValueError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return None
    return (
        f"a rank needs {needed} file descriptors, and its limit on open files is {soft}. "
        "Raise it with `ulimit -n`."
    )
