import asyncio
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
import torch

from gradhooks import HookError, Tracer, add_tracer, trace
from gradhooks.config.schema import TelemetryConfig
from gradhooks.telemetry import Recorder
from gradhooks.tracing import NvtxTracer, ProfilerTracer, TelemetryTracer, tracers


def logger(log, tag=""):
    class Logger(Tracer):
        @classmethod
        @contextmanager
        def trace(cls, event_name, arg):
            log.append(f"{tag}<{event_name}" + ("" if arg is None else f" {arg}"))
            try:
                yield
            except BaseException as error:
                log.append(f"{tag}!{type(error).__name__}")
                raise
            finally:
                log.append(f"{tag}{event_name}>")

    return Logger


def test_spans_and_tracers_nest():
    log = []
    with add_tracer(logger(log, "1")), add_tracer(logger(log, "2")), trace("a", 7), trace("b"):
        pass
    with trace("unseen"):
        pass
    assert log == ["1<a 7", "2<a 7", "1<b", "2<b", "2b>", "1b>", "2a>", "1a>"]


def test_every_tracer_sees_an_exception_and_none_can_swallow_it():
    class Swallower(Tracer):
        @classmethod
        def trace(cls, event_name, arg):
            return suppress(KeyError)

    log = []
    with add_tracer(logger(log)), add_tracer(Swallower), pytest.raises(KeyError), trace("a"):
        raise KeyError
    assert log == ["<a", "!KeyError", "a>"]


def test_a_tracer_that_raises_closes_those_before_it():
    class Broken(Tracer):
        @classmethod
        def trace(cls, event_name, arg):
            raise OSError

    log = []
    with add_tracer(logger(log)), add_tracer(Broken), pytest.raises(OSError), trace("a"):
        log.append("body")
    assert log == ["<a", "!OSError", "a>"]


def test_the_decorator_spans_the_whole_call():
    log = []

    @trace("f")
    def depth(n):
        return depth(n - 1) + 1 if n else 0

    @trace("g")
    def generate():
        yield log.append("body")

    @trace("c")
    async def wait():
        log.append("body")

    with add_tracer(logger(log)):
        assert depth(1) == 1
        list(generate())
        asyncio.run(wait())
    assert log == ["<f", "<f", "f>", "f>", "<g", "body", "g>", "<c", "body", "c>"]
    assert depth.__name__ == "depth"


def test_a_span_keeps_the_tracers_that_it_opened_with():
    log, span = [], trace("a")
    with span:
        handle = add_tracer(logger(log))
        with span:
            assert handle.remove()
    assert log == ["<a", "a>"]


def test_a_class_added_twice_gets_each_span_once():
    tracer = logger(log := [])
    with add_tracer(tracer):
        with add_tracer(tracer), trace("a"):
            pass
        with trace("b"):
            pass
    assert log == ["<a", "a>", "<b", "b>"]


def test_mistakes_are_named():
    class NoClassmethod(Tracer):
        @contextmanager
        def trace(cls, event_name, arg):
            yield

    class NoManager(Tracer):
        @classmethod
        def trace(cls, event_name, arg):
            yield

    for tracer, message in [
        (Tracer(), "class itself"),
        (NoClassmethod, "needs @classm"),
        (NoManager, "needs @context"),
    ]:
        with pytest.raises(HookError, match=message):
            add_tracer(tracer)
    with pytest.raises(HookError, match="name of the span"):
        trace(print)


def test_tracing_does_not_import_torch():
    code = "import sys, gradhooks\nwith gradhooks.trace('a'): assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def close_on_another_thread(name):
    span = trace(name)
    span.__enter__()
    (thread := threading.Thread(target=span.__exit__, args=(None, None, None))).start()
    thread.join()


def test_profiler_tracer():
    with add_tracer(ProfilerTracer), torch.profiler.profile() as profile:
        with trace("outer"), trace("inner", 3):
            torch.ones(2).sin()
        close_on_another_thread("gradhooks.backward")
    events = {event.name: event for event in profile.events()}
    assert events["aten::sin"].cpu_parent.name == "inner[3]"
    assert events["inner[3]"].cpu_parent.name == "outer"
    assert "gradhooks.backward" in events or torch.__version__ < "2.12"  # 2.11's profiler drops such a range


def test_telemetry_tracer(tmp_path):
    recorder = Recorder(TelemetryConfig(dir=str(tmp_path)), rank=0, world=1, run_id="spans", clock_offset=0)
    inner = trace("inner", {"x": torch.ones(1), "n": [1, 2]})
    with add_tracer(TelemetryTracer), pytest.raises(KeyError), trace("outer", 3), inner:
        raise KeyError
    recorder.flush()
    records = map(json.loads, (tmp_path / "rank-0.jsonl").read_text().splitlines())
    inner, outer = (record for record in records if record["kind"] == "span")
    assert (outer["name"], outer["arg"], outer["thread"]) == ("outer", 3, threading.current_thread().name)
    assert inner["arg"] == "x=<Tensor>, n=1, 2"
    assert 0 <= inner["duration_ms"] <= outer["duration_ms"]


@pytest.fixture
def nvtx(monkeypatch):
    """Replaces the C functions under `torch.cuda.nvtx` with the given object."""
    tracers._has_nvtx.cache_clear()
    yield lambda library: monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", library)
    tracers._has_nvtx.cache_clear()


def test_nvtx_uses_a_process_wide_range_where_a_span_changes_threads(nvtx):
    calls = []

    class Library:
        def __getattr__(self, name):
            return lambda *args: calls.append((name, *args)) or 42

    nvtx(Library())
    with add_tracer(NvtxTracer):
        with trace("gradhooks.launch", 0):
            pass
        close_on_another_thread("gradhooks.backward")
    assert calls[1:] == [
        ("rangePushA", "gradhooks.launch[0]"),
        ("rangePop",),
        ("rangeStartA", "gradhooks.backward"),
        ("rangeEnd", 42),
    ]


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a build without NVTX")
def test_nvtx_warns_once_on_a_cpu_build(nvtx):
    with pytest.warns(UserWarning, match="no NVTX") as caught, add_tracer(NvtxTracer), trace("a"), trace("b"):
        pass
    assert len(caught) == 1


@pytest.mark.gpu
def test_nvtx_is_found_on_a_cuda_build():
    with add_tracer(NvtxTracer), trace("a"):
        close_on_another_thread("gradhooks.backward")
    assert tracers._has_nvtx()
