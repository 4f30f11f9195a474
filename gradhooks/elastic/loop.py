"""`elastic.run`: enter the user's function again, in the same process, after each change of ranks."""

import gc
import os
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from gradhooks._torch import distributed as backends
from gradhooks.comm.startup import init
from gradhooks.config import load
from gradhooks.elastic import protocol
from gradhooks.elastic.generation import Generation
from gradhooks.elastic.member import Member
from gradhooks.elastic.progress import Pause, Progress
from gradhooks.elastic.protocol import NO_STATE, Cause, View
from gradhooks.elastic.rollback import Rollback
from gradhooks.elastic.state import State
from gradhooks.errors import RankLostError, UnsupportedError
from gradhooks.observe.watchdog.limits import shared_limits
from gradhooks.parallel.state import WrapperState
from gradhooks.replica.group import GroupReducer
from gradhooks.telemetry.recorder import JOINING_VARIABLE

_Result = TypeVar("_Result")
_has_run = False


def run(train: Callable[[], _Result], /, **state: Any) -> _Result:
    """Call `train()`, and call it again whenever ranks have left or joined. Returns what it returns.

    `state` is all that training changes: the model, the optimizer, the sampler, and anything else with a
    `state_dict`. Each entry finds it as it was after the last completed step, and a new default process
    group. Ranks come and go only under `gradhooks run --nnodes MIN:MAX`; elsewhere `train` is called once.
    """
    global _has_run
    if not callable(train):
        raise TypeError(f"elastic.run takes the function to call, and was given a {type(train).__name__}")
    objects = State(state)
    if not dist.is_initialized():
        init()
    progress = Progress(objects)
    if protocol.STORE_VARIABLE not in os.environ:
        with progress.following():
            return train()
    if _has_run:
        raise UnsupportedError(
            "a script can call elastic.run only once, since a rank that joins starts there"
        )
    job, _has_run = _Job(objects, progress), True
    with progress.following(), closing(Member(progress)) as member:
        return job.run(train, member)


class _Job:
    def __init__(self, state: State, progress: Progress) -> None:
        self._state, self._progress = state, progress
        self._wrappers = _wrappers()
        state.check_can_move(self._wrappers)
        self._rollback = progress.rollback = Rollback(state)
        self._config = shared_limits(
            [each.config.watchdog for each in self._wrappers] or [load(None).watchdog]
        )
        self._backend = dist.get_backend_config() if dist.get_backend() == "undefined" else dist.get_backend()
        devices = (p.device for each in state.optimizers for g in each.param_groups for p in g["params"])
        self._gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
        self._device = self._gpus[0] if self._gpus else torch.device("cpu")
        self._has_state = not os.environ.pop(JOINING_VARIABLE, None)
        self._error: Exception | None = None  # the last, unless a peer caused it

    def run(self, train: Callable[[], _Result], member: Member) -> _Result:
        progress = self._progress
        self._await_devices()  # the script's first group is about to be aborted
        while True:
            generation = member.next_generation(
                progress.steps if self._has_state else NO_STATE, progress.sampled, progress.settled
            )
            if isinstance(generation, View):
                if self._error is not None:
                    raise self._error
                raise RankLostError(generation.reason)
            self._error = error = None
            try:
                self._enter(generation, member)
                result = train()
                progress.settled = True
                generation.await_peers("the end of `train`")
                if member.finished():
                    generation.hand_over()
                    return result
            except Pause:
                pass
            except Exception as caught:
                error = caught
            self._leave(generation, member, error)
            # The locals of `train` may hold memory in cycles. A GPU needs it now, for a larger share of the
            # batch. On CPU it can wait until a rank joins, since a collection takes a quarter of a second.
            collects = bool(self._gpus) or error is None
            del generation, error
            if collects:
                gc.collect()
            torch.cuda.empty_cache()  # torch keeps a cache for each stream, and the next group has new ones

    def _enter(self, generation: Generation, member: Member) -> None:
        self._release_wrappers()
        backends.discard_groups()  # the script's first, if that is still there
        view, progress = generation.view, self._progress
        generation.form(
            member.open_store, member.store_port, self._backend, self._device, self._config, progress
        )
        comm = generation.reducer.comm
        for wrapper in self._wrappers:
            wrapper.join_default_group()
        mine = progress.position() if comm.rank == view.source else []
        position = comm.control.all_reduce_object("counting steps", mine, max)
        self._state.share(comm, view.source, view.behind, self._device)
        self._has_state = generation.is_formed = True
        progress.resume(position)
        progress.before_step = generation.confirm_async_collectives
        progress.await_peers = generation.await_peers
        self._rollback.train_entered(is_reentry=view.generation > 1)
        member.began_training(progress.steps)

    def _leave(self, generation: Generation, member: Member, error: Exception | None) -> None:
        if member.stopped(error) is not Cause.PEER:
            self._error = error
        generation.abort()
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # they hold activations, and a data loader's workers
        self._release_wrappers()
        generation.close()
        self._await_devices()  # an aborted transfer may still write to memory that is free again
        self._state.drop_broken_step()
        self._progress.recover()

    def _await_devices(self) -> None:
        for device in self._gpus:
            torch.cuda.synchronize(device)

    def _release_wrappers(self) -> None:
        """One that `train` made is made again, so only those from before it move on."""
        for wrapper in {*self._wrappers, *_wrappers()}:
            wrapper.leave_group()


def _wrappers() -> list[WrapperState]:
    reducer = GroupReducer.find(dist.group.WORLD)
    return cast(list[WrapperState], reducer.wrappers()) if reducer else []
