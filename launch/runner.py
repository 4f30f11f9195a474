"""A job from start to report, whichever launcher runs it."""

import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import cloudpickle

from gradhooks.errors import GradhooksError
from gradhooks.telemetry.folder import MANIFEST, rank_files

from .console import Console, write
from .events import Failure, Finished, Lines, Notice, Started
from .guard import Guard
from .launcher import Launcher
from .prepare import prepare
from .spec import Job, Launch, LaunchError, count


@dataclass(frozen=True)
class Result:
    exit_code: int
    """The first failed rank's, 128 plus the signal that killed it, 1 for a lost node, or 0."""
    folder: Path
    failure: Failure | None
    restarts: int


class Returned(list[Any]):
    """What the function returned on each rank. `result` has the run folder and the restarts."""

    result: Result


class JobFailedError(GradhooksError):
    """A function's job failed. `result` says how."""

    result: Result


@overload
def run(script: str | os.PathLike[str], args: Sequence[str] = (), **options: Any) -> Result: ...
@overload
def run(script: Callable[..., Any], args: Sequence[Any] = (), **options: Any) -> Returned: ...
def run(script: Any, args: Sequence[Any] = (), *, report: bool = True, **options: Any) -> Result | Returned:
    """Runs a script or a function on every rank, shows the output, and prints the report.

    `options` are `Job`'s fields. A job that cannot start raises `LaunchError` or `ConfigError`. A script
    that fails says so in the result, and a function raises `JobFailedError`. Ctrl-C ends the ranks, then
    raises `KeyboardInterrupt`. No process is left, whatever happens.
    """
    if not callable(script):
        return _run(prepare(Job(script, args, **options)), report)[0]
    try:
        call = pickle.dumps((list(map(os.path.abspath, sys.path)), cloudpickle.dumps((script, tuple(args)))))
    except (pickle.PicklingError, TypeError) as error:
        raise LaunchError(f"cannot send the function, its arguments and its globals: {error}") from error
    result, values = _run(prepare(Job(f"{__package__}.call", module=True, **options), call), report)
    returned = (value and pickle.loads(value) for value in values)  # None if it called sys.exit(0)
    outcome = JobFailedError(str(result.failure)) if result.failure else Returned(returned)
    outcome.result = result
    if isinstance(outcome, JobFailedError):
        raise outcome
    return outcome


def _run(launch: Launch, report: bool) -> tuple[Result, Sequence[bytes | None]]:
    session = _Session(launch)
    try:
        finished = session.run()
    except LaunchError:
        _remove_if_unused(launch.folder)
        raise
    if report:
        _report(launch.shown_folder)
    if number := next(iter(session.signals), 0):
        _say(f"stopped by {signal.Signals(number).name}")
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
    if finished.failure:
        after = f" after {count(finished.restarts, 'restart')}" if finished.restarts else ""
        _say(f"the job failed{after}. First failure: {finished.failure}")
    code = finished.failure.exit_code if finished.failure else 0
    return Result(code, launch.folder, finished.failure, finished.restarts), finished.results


class _Session:
    """Shows a launcher's events until the job ends. A first signal goes to the ranks; a second kills them."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._running = False
        self.signals: list[int] = []

    def run(self) -> Finished:
        launch = self._launch
        if not launch.on_cluster:  # there, the driver says it, once it knows the nodes
            _say(launch.headline())
        with self._catching_signals(), _started(launch) as launcher, Console(launch.folder) as console:
            self._launcher = launcher
            while not self.signals or (self._running and len(self.signals) == 1):
                if finished := self._show(launcher, console):
                    return finished
                console.update()
        if self._running:
            _say("killed the ranks at a second signal")
        return Finished()

    def _show(self, launcher: Launcher, console: Console) -> Finished | None:
        match event := launcher.poll(0.05):
            case Lines():
                console.lines(event)
            case Notice():
                console.notice(event.text)
            case Started():
                self._running = event.running
        return event if isinstance(event, Finished) else None

    def _on_signal(self, number: int, frame: object) -> None:
        self.signals.append(number)
        if len(self.signals) > 2:  # the loop must be stuck on a write
            raise KeyboardInterrupt
        if self._running and len(self.signals) == 1:
            self._launcher.interrupt(number)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):  # as under nohup
                        signal.signal(number, self._on_signal)
                        restore.callback(signal.signal, number, before)
            yield


@contextmanager
def _started(launch: Launch) -> Iterator[Launcher]:
    guard, launcher = Guard(), None
    try:
        # Ray puts Unix sockets in here, whose paths must be short.
        short = len(os.fsencode(tempfile.gettempdir())) <= 18
        scratch = Path(tempfile.mkdtemp(prefix="gradhooks-", dir=None if short else "/tmp"))
        guard.own_folder(scratch)
        launcher = Launcher(launch, guard, scratch)
        yield launcher
    finally:
        guard.close()
        if launcher:
            launcher.close()


def _report(folder: Path) -> None:
    """Trouble with the report must not hide how the job ended."""
    try:
        if rank_files(folder):  # or else the launcher's own last line says all that is known
            from gradhooks.report import print_report

            print_report(folder)
        else:
            _say("no report: no rank recorded a backward pass")
    except (GradhooksError, OSError) as error:
        _say(f"no report: {error}")
    except Exception:
        _say(f"no report:\n{traceback.format_exc()}")


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if not rank_files(folder):
            (folder / MANIFEST).unlink()
            folder.rmdir()


def _say(text: str) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    write(f"gradhooks: {text}", sys.stderr)
