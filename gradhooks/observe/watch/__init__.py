"""`gradhooks.watch()`: time a job that uses stock DDP, FSDP2 or its own collectives, and explain its hangs.

Watching must never change a result or end a job. So it sends nothing on the job's groups, never waits for a
device, and runs each of its callbacks through `Watch.safely`, which turns it off at the first error.
"""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradhooks._torch import stock
from gradhooks._torch.autograd import in_backward
from gradhooks._torch.capture import hidden_from_dynamo, skipped_by_dynamo
from gradhooks._torch.distributed import decorate_start
from gradhooks._torch.patches import Holder, Patch, patch, since_import
from gradhooks.config import Config, load
from gradhooks.errors import ending_error
from gradhooks.handle import Handle
from gradhooks.observe import hangs, loop
from gradhooks.observe.scaler import scaler_calls
from gradhooks.observe.stopwatch import Waiting
from gradhooks.observe.watch.job import WatchedJob
from gradhooks.telemetry import events, record_ending_error, stop_writer

_watch: "Watch | None" = None


def watch(config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None) -> Handle:
    """Record this process's steps for `gradhooks report`, and warn if it hangs. Call it on every rank.

    It works whatever wraps the model, before or after `init_process_group`. `config` is as for
    `DataParallel`, and its tables `telemetry`, `watchdog` and `findings` count. A second call replaces
    the first. To stop watching, call `remove()` on the result, or use it in a `with` block.
    """
    global _watch
    loaded = load(config)
    earlier, _watch = _watch, (new := Watch(loaded))
    new.start(earlier)
    return Handle(new.stop)


class Watch:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._patches, self._timing = Holder(), Holder()
        self.job: WatchedJob | None = None  # there is one for each default process group

    def start(self, earlier: "Watch | None") -> None:
        self._patches.take_over(since_import)
        if earlier is not None:
            self._patches.take_over(earlier._patches)
            earlier.stop()
        multiprocessing.util.Finalize(self, _at_exit, exitpriority=1)  # a forked child skips atexit
        self.safely(self._install)

    def stop(self) -> None:
        global _watch
        if _watch is self:
            _watch = hangs.before_warning = None
        try:
            self.stop_timing()
        finally:
            self._patches.release()

    def stop_timing(self) -> None:
        job, self.job, loop.on_training_pass = self.job, None, None
        try:
            if job is not None:
                job.close()
        finally:
            self._timing.release()

    def safely(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        global _watch
        if _watch is not self:
            return
        _watch = hangs.before_warning = None
        events.report("warning", f"watching is off after {type(error).__name__}: {error}. Training goes on.")
        self.safely(self.stop)

    def group_started(self) -> None:
        if self.job is not None:
            self.job.close()
        self.job = WatchedJob(self._config, self.fail, self.stop_timing)

    def _install(self) -> None:
        self._patches.hold(hangs.hang_watch)
        hangs.warn_after(self._config.watchdog.warn_after)
        if self._config.telemetry.enabled:
            self._timing.hold(_watched_steps, scaler_calls)
            self.group_started()
            hangs.before_warning = partial(_tell_job, WatchedJob.open_file)
            loop.on_training_pass = _training_pass_began


@patch("watched steps", runs_hooks=True)
def _watched_steps(changes: Patch) -> None:
    decorate_start(changes, _noticing_start)
    stock.decorate_backward(changes, _timing_backward)
    stock.decorate_ddp(changes, _noticing_ddp, _timing_broadcast)
    loop.time_passes(changes, torch.nn.Module)
    changes.on_removal(register_optimizer_step_post_hook(_optimizer_stepped).remove)


@hidden_from_dynamo
def _tell_job(news: Callable[..., Any], *arguments: object) -> Any:
    current = _watch
    job = current and current.job
    return None if current is None or job is None else current.safely(news, job, *arguments)


def _training_pass_began(module: torch.nn.Module, arguments: object) -> None:
    _tell_job(_follow_fsdp2)
    _tell_job(WatchedJob.forward_began, module, arguments)


def _follow_fsdp2(job: WatchedJob) -> None:
    if not job.follows_fsdp2:
        job.follows_fsdp2 = stock.decorate_fsdp2(_watched_steps, _timing_gather, _timing_wait, _timing_reduce)


def _optimizer_stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _tell_job(WatchedJob.optimizer_stepped, optimizer)


def _noticing_start(start: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(start)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result, current = start(*args, **kwargs), _watch
        if current is not None and current.job is not None and dist.is_initialized():
            current.safely(current.group_started)
        return result

    return init_process_group


def _timing_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    @skipped_by_dynamo
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not kwargs.get("accumulate_grad") or _is_nested():
            return run(roots, *args, **kwargs)
        is_timed, has_raised = _tell_job(WatchedJob.backward_began, roots), True
        try:
            result, has_raised = run(roots, *args, **kwargs), False
            return result
        finally:
            if is_timed:
                _tell_job(WatchedJob.backward_returned, has_raised)

    return run_backward


@hidden_from_dynamo
def _is_nested() -> bool:
    return in_backward()


def _noticing_ddp(post_forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(post_forward)
    @skipped_by_dynamo
    def forward_ended(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _tell_job(WatchedJob.ddp_forward_ended, ddp)
        return post_forward(ddp, *args, **kwargs)

    return forward_ended


def _timing(waiting: Waiting, is_wait: Callable[[Any], bool]) -> Callable[[Any], Any]:
    """A decorator for a method of DDP or FSDP2. `is_wait` says of its object whether to time the call."""

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        @skipped_by_dynamo
        def timed(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not _tell_job(lambda job: is_wait(owner)):
                return method(owner, *args, **kwargs)
            return loop.timed_wait(waiting, partial(method, owner, *args, **kwargs))

        return timed

    return decorate


_timing_broadcast = _timing("reduction", lambda ddp: True)
# On a GPU, `unshard` only queues the gather on a side stream, and the loop waits in `wait_for_unshard`.
_timing_gather = _timing("gather", lambda group: group.device.type == "cpu")
_timing_wait = _timing("gather", stock.has_gather_pending)
_timing_reduce = _timing("reduction", lambda group: True)


@atexit.register
def _at_exit() -> None:
    if _watch is not None and _watch.job is not None:
        if isinstance(ending_error(), Exception):
            _tell_job(WatchedJob.open_file)
            record_ending_error()
        _tell_job(WatchedJob.flush)
        stop_writer()


def _forget_parent() -> None:
    global _watch
    _watch = None


os.register_at_fork(after_in_child=_forget_parent)
