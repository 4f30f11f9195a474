"""The errors that gradhooks raises. docs/errors.md explains each."""

import sys
import threading
from collections.abc import Iterable, Sequence


class GradhooksError(RuntimeError):
    """Base of every gradhooks error. The command line prints these without a traceback."""


class ConfigError(GradhooksError, ValueError):
    """A config, a saved plan or a plugin is not valid."""


class UnsupportedError(GradhooksError):
    """A combination of features that cannot give right results."""


class HookError(GradhooksError):
    """A user's hook raised, or was given or returned something unusable."""


class MismatchError(GradhooksError):
    """Ranks differ in their models, configs or calls."""


class BackwardError(GradhooksError):
    """Backward raised on another rank. The ranks are still in step, so the loop may go on."""


class DriftError(GradhooksError):
    """The replicas' weights differ, or are about to."""


class NonFiniteError(GradhooksError):
    """A gradient held a NaN or an infinity, and `watchdog.on_nonfinite` is "error"."""


class UnevenInputsError(GradhooksError):
    """A rank left the training loop while its peers were still in it."""


class RankLostError(GradhooksError):
    """A rank crashed or was killed."""


class StallError(GradhooksError):
    """A rank stayed away for longer than `watchdog.abort_after`."""


def ending_error() -> BaseException | None:
    """The uncaught exception that is ending this process, if there is one. A plain exit is none.

    An exception that the script is handling does not count, since the script may go on. Nor does one that a
    notebook, a prompt or a test runner has shown, although these also leave it in `sys.last_value`.
    """
    handled, shown = sys.exception(), getattr(sys, "last_value", None)
    # A child of multiprocessing runs its finalizers while the exception passes through its outermost frame.
    reached = handled.__traceback__ if handled is not None else None
    if reached is not None and reached.tb_frame.f_globals.get("__name__") == "multiprocessing.process":
        return None if isinstance(handled, SystemExit) else handled
    if shown is None or shown.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    is_exiting = not threading.main_thread().is_alive()
    return shown if is_exiting and shown.__traceback__.tb_frame.f_back is None else None


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', 'ranks 0, 2', or the first eight and a count of the rest."""
    ordered = sorted(ranks)
    listed = ", ".join(map(str, ordered[:8]))
    rest = f" and {len(ordered) - 8} more" if len(ordered) > 8 else ""
    return f"rank{'s' if len(ordered) != 1 else ''} {listed}{rest}"


class Members(tuple[int, ...]):
    """The global rank of each rank of a process group. Messages name those, as launchers and logs do."""

    def of(self, ranks: Iterable[int]) -> list[int]:
        return [self[rank] for rank in ranks]

    def name(self, *ranks: int) -> str:
        return name_ranks(self.of(ranks))

    def contrast(self, values: Sequence[object]) -> str:
        """'a on rank 0, but b on ranks 1, 2', from each rank's value."""
        ranks: dict[str, list[int]] = {}
        for rank, value in enumerate(values):
            ranks.setdefault(str(value), []).append(rank)
        return ", but ".join(f"{value} on {self.name(*each)}" for value, each in list(ranks.items())[:4])
