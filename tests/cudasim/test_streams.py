"""The simulator finds races between streams, and can break its device."""

import threading

import torch

from tests.cudasim.support import ONLY_SIMULATED, alone, error_of

pytestmark = ONLY_SIMULATED


def _read_on_side_stream(waits):
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return error_of(x.neg)


def test_a_missing_wait_is_a_race():
    assert alone(_read_on_side_stream, True) is None
    assert alone(_read_on_side_stream, False).startswith("cudasim: race: neg reads")


def _reuse_memory_of_side_stream(records):
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.neg()
    if records:
        x.record_stream(side)
    del x
    return error_of(lambda: torch.ones(4, device="cuda"))


def test_a_missing_record_stream_is_a_race():
    assert alone(_reuse_memory_of_side_stream, True) is None
    assert alone(_reuse_memory_of_side_stream, False).startswith("cudasim: race: fill_ writes")


def _use_broken_device():
    import cudasim_kernels

    x, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    event = stream.record_event()
    cudasim_kernels.break_device()
    uses = event.query, event.synchronize, stream.query, stream.synchronize, torch.cuda.synchronize, x.neg
    return {error_of(use) for use in uses * 2}


def test_a_broken_device_fails_every_use():
    assert alone(_use_broken_device) == {"CUDA error: device-side assert triggered"}


def _break_during_wait():
    import cudasim_kernels

    torch.cuda._sleep(60 * 10**9)
    threading.Timer(0.1, cudasim_kernels.break_device).start()
    return error_of(torch.cuda.synchronize)


def test_a_broken_device_ends_a_wait():
    assert alone(_break_during_wait) == "CUDA error: device-side assert triggered"
