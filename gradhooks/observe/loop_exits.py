"""Tell a rank that has run out of batches from one that makes a call which its peers do not make.

Both end up in a collective while their peers go on training, but `join()` helps only the first. The script's
source shows the difference: the first rank has left a loop that its peers are still in.
"""

import ast
import linecache
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

from gradhooks.telemetry.places import frames

JOIN_ADVICE = "If it ran out of batches before its peers, put the loop inside `with model.join():`."
SAME_CALLS_ADVICE = "Every rank must make the same collective calls in the same order."
_OUTER_FRAMES = 24


def outline(innermost: FrameType | None) -> str:
    """A stack's outer frames, as text that can be sent to a peer. Each line has a file and a line number."""
    outwards = [f"{each.f_code.co_filename}:{each.f_lineno}" for each in frames(innermost)]
    return "\n".join(outwards[::-1][:_OUTER_FRAMES])


def has_left_the_loop(waiting: str, training: str) -> bool:
    """Whether the first stack is past a loop that the second is in, and in no branch of its own.

    It is also true if the source cannot be read, since uneven data is then the likelier cause. `training`
    must be from this host or from one with the same files.
    """
    for theirs, ours in zip(waiting.splitlines(), training.splitlines(), strict=False):
        (_, _, waits_at), (file, _, trains_at) = theirs.rpartition(":"), ours.rpartition(":")
        if waits_at == trains_at:
            continue
        with suppress(SyntaxError, ValueError):
            if nodes := list(ast.walk(ast.parse("".join(linecache.getlines(file)))))[1:]:
                around_wait, around_training = (_around(nodes, int(line)) for line in (waits_at, trains_at))
                loops = [
                    each for each in around_training - around_wait if isinstance(each, ast.For | ast.While)
                ]
                branches = [each for each in around_wait - around_training if isinstance(each, ast.If)]
                has_called_loop = not _is_in_loop(around_wait) and int(waits_at) > int(trains_at)
                return bool(loops or has_called_loop) and not branches
        break
    return True


def _around(nodes: Sequence[ast.AST], line: int) -> set[ast.stmt]:
    statements = (each for each in nodes if isinstance(each, ast.stmt))
    return {each for each in statements if each.lineno <= line <= (each.end_lineno or 0)}


def _is_in_loop(statements: set[ast.stmt]) -> bool:
    return any(isinstance(each, ast.For | ast.While) for each in statements)
