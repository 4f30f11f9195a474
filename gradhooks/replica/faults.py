"""What follows when the watchdog finds a fault: the job ends, on every rank, with that cause."""

import ctypes
import os
import sys
import threading

from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from gradhooks import errors, telemetry
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.waits import Fault
from gradhooks.errors import GradhooksError, UnevenInputsError
from gradhooks.observe.watchdog.heartbeat import State


class EndTheJob:
    """It does not abort NCCL: a host that was let go would step on gradients that were never reduced.

    In an elastic job it only notes the fault, and the driver decides what follows.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._trainer = comm, threading.get_ident()

    def on_fault(self, fault: Fault, state: State) -> None:
        self._comm.waits.fail(fault)
        if self._comm.waits.is_recoverable:
            return
        if fault.kind is UnevenInputsError and self._comm.global_rank in fault.ranks and state.collective:
            _raise_in_thread(self._trainer, fault)

    def on_stuck(self, fault: Fault) -> None:
        if self._comm.waits.is_recoverable:
            return
        telemetry.flush_all()
        print(f"{fault.kind.__name__}: {fault.message}", file=sys.stderr, flush=True)
        try:
            raise fault.kind(fault.message)
        except GradhooksError as error:  # where the launcher looks for a rank's error
            get_error_handler().record_exception(error)
        finally:
            os._exit(1)


def _raise_in_thread(thread: int, fault: Fault) -> None:
    """Make the user's blocked collective end with this fault, and not with "connection closed by peer"."""

    def initialize(error: GradhooksError) -> None:
        fault.kind.__init__(error, fault.message)

    kind = type(fault.kind.__name__, (fault.kind,), {"__init__": initialize, "__module__": errors.__name__})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))
