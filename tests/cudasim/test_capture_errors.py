"""What breaks a graph capture on CUDA breaks it here."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cudasim.support import ONLY_SIMULATED, alone

pytestmark = ONLY_SIMULATED

# CUDA's error codes, and its capture modes.
INVALID_VALUE, UNSUPPORTED, INVALIDATED, MERGE, UNJOINED = 1, 900, 901, 902, 904
ISOLATION, IMPLICIT, CAPTURED_EVENT, WRONG_THREAD = 905, 906, 907, 908
MODES = {"global": 0, "thread_local": 1, "relaxed": 2}


def _code_of(function, *args):
    try:
        function(*args)
    except torch.AcceleratorError as error:
        return error.error_code
    return 0


class _Scene:
    """A capture that is under way, with one kernel in it. `earlier` was recorded before it began."""

    def __init__(self, mode):
        self.x = torch.ones(4, device="cuda")
        self.stream, self.side = torch.cuda.Stream(), torch.cuda.Stream()
        self.earlier = self.side.record_event(torch.cuda.Event(enable_timing=True))
        torch.cuda.synchronize()
        torch.cuda.set_stream(self.stream)
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(capture_error_mode=mode)
        self.x += 1
        self.captured = self.stream.record_event(torch.cuda.Event(enable_timing=True))

    def fork(self):
        self.side.wait_stream(self.stream)
        with torch.cuda.stream(self.side):
            self.x += 1

    def fork_and_join(self):
        self.fork()
        self.stream.wait_stream(self.side)

    def work_after_join(self):
        self.fork_and_join()
        with torch.cuda.stream(self.side):
            self.x.neg()

    def merge(self):
        self.other = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.side):
            self.other.capture_begin(capture_error_mode="relaxed")
        self.side.wait_event(self.captured)

    def launch_after_error(self):
        _code_of(self.stream.query)
        self.x += 1


# What is done in a relaxed capture, the error that it gives, and the error that ending the capture gives.
CASES = {
    "a joined stream": (_Scene.fork_and_join, 0, 0),
    "a stream that waits and does nothing": (lambda s: s.side.wait_stream(s.stream), 0, 0),
    "an unjoined stream": (_Scene.fork, 0, UNJOINED),
    "work after the join": (_Scene.work_after_join, 0, UNJOINED),
    "a wait on uncaptured work": (lambda s: s.stream.wait_event(s.earlier), ISOLATION, INVALIDATED),
    "a wait by the default stream": (
        lambda s: s.captured.wait(torch.cuda.default_stream()),
        IMPLICIT,
        INVALIDATED,
    ),
    "a wait by another capture": (_Scene.merge, MERGE, INVALIDATED),
    "stream.synchronize": (lambda s: s.stream.synchronize(), UNSUPPORTED, INVALIDATED),
    "stream.query": (lambda s: s.stream.query(), UNSUPPORTED, INVALIDATED),
    "cuda.synchronize": (lambda s: torch.cuda.synchronize(), UNSUPPORTED, INVALIDATED),
    "item": (lambda s: s.x[0].item(), UNSUPPORTED, INVALIDATED),
    "nonzero": (lambda s: s.x.nonzero(), UNSUPPORTED, INVALIDATED),
    "event.query": (lambda s: s.captured.query(), CAPTURED_EVENT, INVALIDATED),
    "event.synchronize": (lambda s: s.captured.synchronize(), CAPTURED_EVENT, INVALIDATED),
    "event.elapsed_time": (lambda s: s.earlier.elapsed_time(s.captured), CAPTURED_EVENT, INVALIDATED),
    "a kernel after an error": (_Scene.launch_after_error, INVALIDATED, INVALIDATED),
}


def _act_in_capture(case):
    scene = _Scene("relaxed")
    return _code_of(CASES[case][0], scene), _code_of(scene.graph.capture_end)


@pytest.mark.parametrize("case", CASES)
def test_rules_that_no_mode_relaxes(case):
    assert alone(_act_in_capture, case) == CASES[case][1:]


def _use_event_after_capture():
    scene = _Scene("global")
    scene.graph.capture_end()
    scene.graph.replay()
    event = scene.captured
    uses = event.query, event.synchronize, event.wait, lambda: scene.earlier.elapsed_time(event)
    stale = [_code_of(use) for use in uses]
    event.record()
    event.synchronize()
    return stale, [_code_of(use) for use in uses]


def test_a_captured_event_is_invalid_until_it_is_recorded_again():
    assert alone(_use_event_after_capture) == ([INVALID_VALUE] * 4, [0] * 4)


def _on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def _end_on_another_thread():
    scene = _Scene("global")

    def end():
        with torch.cuda.stream(scene.stream):
            return _code_of(scene.graph.capture_end)

    return _on_another_thread(end)


def test_a_capture_ends_on_the_thread_that_began_it():
    assert alone(_end_on_another_thread) == WRONG_THREAD


def _unsafe_call_in_every_mode(call):
    """Torch may refuse to capture again after a failure, so this asks the runtime itself."""
    runtime = ctypes.CDLL(None)
    stream, event = torch.cuda.Stream(), torch.cuda.current_stream().record_event()
    torch.cuda.synchronize()
    handle, out = ctypes.c_void_p(stream.cuda_stream), ctypes.byref(ctypes.c_void_p())

    def call_in(mode):
        mode = ctypes.c_int(MODES[mode])
        runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        if call == "cudaMalloc":
            code = runtime.cudaMalloc(out, ctypes.c_size_t(512))
        else:
            code = runtime.cudaEventQuery(ctypes.c_void_p(event.cuda_event))
        runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        return code

    broken = {}
    for capture_mode, thread, thread_mode in itertools.product(MODES, ["own", "other"], MODES):
        assert runtime.cudaStreamBeginCapture(handle, MODES[capture_mode]) == 0
        code = call_in(thread_mode) if thread == "own" else _on_another_thread(call_in, thread_mode)
        codes = code, runtime.cudaStreamEndCapture(handle, out)
        if any(codes):
            broken[capture_mode, thread, thread_mode] = codes
    return broken


@pytest.mark.parametrize("call", ["cudaEventQuery", "cudaMalloc"])
def test_the_modes_decide_whether_an_unsafe_call_breaks_a_capture(call):
    forbidden = [
        ("global", "own", "global"),
        ("global", "own", "thread_local"),
        ("global", "other", "global"),
        ("thread_local", "own", "global"),
        ("thread_local", "own", "thread_local"),
    ]
    assert alone(_unsafe_call_in_every_mode, call) == dict.fromkeys(forbidden, (UNSUPPORTED, INVALIDATED))


def _query_from_thread(mode):
    scene = _Scene("global")
    exchange = ctypes.CDLL(None).cudaThreadExchangeStreamCaptureMode
    _on_another_thread(exchange, ctypes.byref(ctypes.c_int(MODES["relaxed"])))  # it binds no other thread

    def query():
        if mode:
            exchange(ctypes.byref(ctypes.c_int(MODES[mode])))
        return _code_of(scene.earlier.query)

    return _on_another_thread(query), _code_of(scene.graph.capture_end)


def test_a_watchdog_thread_must_set_its_own_mode():
    assert alone(_query_from_thread, None) == (UNSUPPORTED, INVALIDATED)
    assert alone(_query_from_thread, "thread_local") == (0, 0)
