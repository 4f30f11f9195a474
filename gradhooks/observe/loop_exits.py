"""Tell a rank that has run out of batches from one that makes a call which its peers do not make.

Both end up in a collective while their peers go on training, but `join()` helps only the first. The script's
source shows the difference: the first rank has left a loop that its peers are still in.
"""

import ast
import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from types import FrameType

from gradhooks.telemetry.places import frames, is_plumbing

JOIN_ADVICE = "If it ran out of batches before its peers, put the loop inside `with model.join():`."
SAME_CALLS_ADVICE = "Every rank must make the same collective calls in the same order."
_OUTER_FRAMES = 24
_ASKS_FOR_THE_RANK = re.compile(r"rank|main|master|primary|zero|leader|chief", re.IGNORECASE)


def outline(innermost: FrameType | None) -> str:
    """The script's part of a stack, as text for a peer. It has a file and a line number for each frame."""
    own = (each for each in frames(innermost) if not is_plumbing(each.f_code.co_filename))
    return "\n".join([f"{each.f_code.co_filename}:{each.f_lineno}" for each in own][::-1][:_OUTER_FRAMES])


def has_left_the_loop(waiting: str, training: str) -> bool:
    """Whether the first outline is outside a loop that the second is in, and in no branch for certain ranks.

    It is also true if the source cannot be read, since uneven data is then the likelier cause.
    """
    waits, trains = waiting.splitlines(), training.splitlines()
    pairs = zip(map(os.path.basename, waits), map(os.path.basename, trains), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    try:
        around_wait, around_training = (_statements_around(stack[shared:]) for stack in (waits, trains))
    except (OSError, SyntaxError, ValueError):
        return True
    only_training = (node for key, node in around_training.items() if key not in around_wait)
    only_waiting = (node for key, node in around_wait.items() if key not in around_training)
    conditions = (ast.unparse(node.test) for node in only_waiting if isinstance(node, ast.If))
    is_for_some_ranks = any(map(_ASKS_FOR_THE_RANK.search, conditions))
    return any(isinstance(node, ast.For | ast.While) for node in only_training) and not is_for_some_ranks


def _statements_around(places: Sequence[str]) -> dict[tuple[str, int], ast.stmt]:
    """The compound statements that hold these lines, by their file's name and their first line."""
    found = {}
    for file, _, line in (place.rpartition(":") for place in places):
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.stmt) and node.lineno <= int(line) <= (node.end_lineno or 0):
                found[os.path.basename(file), node.lineno] = node
    return found
