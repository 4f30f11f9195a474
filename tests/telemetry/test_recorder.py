import errno
import gc
import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gradhooks.config import TelemetryConfig
from gradhooks.telemetry import Recorder, emit_all, flush_all, rank_file, sampling, stop_writer, writer


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in ("GRADHOOKS_RUN_DIR", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)


def recorder(path=None, rank=0, **config):
    config = TelemetryConfig(dir=path and str(path), **config)
    return Recorder(config, rank=rank, world=2, run_id="run", clock_offset=0.25)


def step(number, buckets=2, model=0, end=100.0, name='layer."é".weight'):
    timing = dict(bytes=1000, ready=50.5, launched=51.0, started=52.0, finished=90.125, last=name)
    times = dict(
        forward_start=10.0, forward_wait=5.0, forward_end=35.0, backward_start=40.0, backward_end=80.0
    )
    return dict(kind="step", model=model, step=number, plan=0, time=1.8e9 + number, **times) | dict(
        end=end, exposed_ms=end - 80, extra_bytes=7, buckets=[dict(timing, index=n) for n in range(buckets)]
    )


def span(arg=None):
    return dict(kind="span", name="load", arg=arg, time=1.8e9, duration_ms=1.0, thread="main")


def records(path, kind=None, rank=0):
    found = [json.loads(line) for line in (path / f"rank-{rank}.jsonl").read_text().splitlines()]
    return [record for record in found if kind in (None, record["kind"])]


def writer_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gradhooks-telemetry"]


def test_records_come_back_as_they_were_emitted(tmp_path):
    emitted = [step(0) | {"contention_ms": 38.5}, span("a"), step(1, buckets=0)]
    one = recorder(tmp_path, rank=1)
    for record in emitted:
        one.emit(record)
    one.flush()
    start, *rest = records(tmp_path, rank=1)
    assert rest == emitted
    assert (start["kind"], start["rank"], start["world"], start["clock_offset"]) == ("start", 1, 2, 0.25)
    assert json.loads((tmp_path / "run.json").read_text())["format"] == 1


def test_a_steps_times_are_rounded_to_a_microsecond_and_new_fields_are_kept(tmp_path):
    record = step(0, buckets=1, end=100 / 3) | {"time": 1.8e9 + 1 / 3, "note": "new"}
    record["buckets"][0] |= {"ready": 2 / 3, "note": "new"}
    one = recorder(tmp_path)
    one.emit(record)
    one.flush()
    [written] = records(tmp_path, "step")
    [timing] = written["buckets"]
    assert (written["time"], written["end"], timing["ready"]) == (1800000000.333333, 33.333, 0.667)
    assert written["note"] == timing["note"] == "new"
    assert (record["end"], record["buckets"][0]["ready"]) == (100 / 3, 2 / 3)


def test_wrappers_share_a_file_and_events_reach_every_file(tmp_path):
    first, second, elsewhere = recorder(tmp_path / "a"), recorder(tmp_path / "a"), recorder(tmp_path / "b")
    first.emit(step(0))
    second.emit(step(0, model=1))
    emit_all(span())
    flush_all()
    assert [r["kind"] for r in records(tmp_path / "a")] == ["start", "step", "step", "span"]
    assert [r["kind"] for r in records(elsewhere.folder)] == ["start", "span"]


def test_stats_are_medians_and_means_of_recent_steps_and_need_no_folder():
    one = recorder()
    keys = one.stats().keys()
    for number in range(500):
        one.emit(step(number, end=900.0 if number < 400 or number % 10 == 0 else 100.0))
    parts = dict(before_forward_ms=10, forward_ms=25, backward_ms=40, exposed_ms=25, exposed_share=0.25)
    parts |= dict(
        mean_step_ms=180, p99_step_ms=900, input_ms=10, optimizer_ms=0, collective_ms=0, gather_ms=0
    )
    parts |= dict(grad_norm=0, own_grad_norm=0, memory_bytes=0)
    assert one.stats() == dict(
        steps=500, nonfinite=0, overflows=0, step_ms=100, **parts, buckets=2, bytes=2007
    )
    assert one.folder is None and one.stats().keys() == keys


def test_stats_count_the_buckets_of_the_latest_step_that_timed_them():
    one, seen = recorder(), []
    for number, buckets in enumerate([0, 3, 0, 2, 0]):
        one.emit(step(number, buckets) | {"extra_bytes": number})
        seen.append((one.stats()["buckets"], one.stats()["bytes"]))
    assert seen == [(0, 0), (3, 3001), (3, 3002), (2, 2003), (2, 2004)]


def test_disabled_telemetry_makes_no_folder(tmp_path):
    one = recorder(tmp_path / "run", enabled=False)
    one.emit(step(0))
    one.flush()
    assert not (tmp_path / "run").exists() and one.stats()["steps"] == 0


def test_a_bad_record_is_counted_and_costs_no_other(tmp_path):
    loop = []
    loop.append(loop)
    one = recorder(tmp_path)
    for record in ({}, {"kind": "step"}, span(loop), step(0)):
        one.emit(record)
    one.flush()
    assert len(records(tmp_path, "step")) == 1
    assert records(tmp_path, "dropped")[-1]["counts"]["malformed"] >= 2


def test_a_long_run_is_sampled_and_loses_no_step_from_its_sums(tmp_path):
    one = recorder(tmp_path)
    for number in range(5000):
        one.emit(step(number, end={3001: 777.0, 4001: 120.0}.get(number, 100.0)))
    del one  # a wrapper that is dropped still leaves its last step
    gc.collect()
    flush_all()
    steps = records(tmp_path, "step")
    skipped = [s["skipped"] for s in steps if "skipped" in s]
    assert [s["step"] for s in steps[:2000]] == list(range(2000))
    assert len(steps) < 2070 and steps[-1]["step"] == 4999
    assert len(steps) + sum(s["steps"] for s in skipped) == 5000
    total = sum(s["end"] for s in steps) + sum(s["steps"] * s["step_ms"] for s in skipped)
    assert total == pytest.approx(5000 * 100 + 697, abs=0.1)
    assert max(s["max_step_ms"] for s in skipped) == 120
    assert [s["step"] for s in steps if s["end"] > 100] == [3001]  # a slow step is kept


@pytest.mark.slow
def test_a_million_steps_stay_under_100_mb_whatever_is_emitted(tmp_path):
    file = rank_file.RankFile(tmp_path / "rank-0.jsonl", {"kind": "start", "run_id": "run"})
    padding = "x" * 100_000
    plan, event = {"kind": "plan", "reason": padding}, {"kind": "event", "message": padding}
    batch = []
    sampler = sampling.Sampler(batch.append)
    wide = dict.fromkeys(("forward_start", "forward_end", "backward_start", "backward_end"), 9999999.999)
    record = step(0, buckets=1, end=9999999.999, name=padding[:4000]) | wide | {"contention_ms": 9999999.999}
    record |= dict.fromkeys(("input_ms", "optimizer_ms", "gc_ms", "no_grad_ms"), 9999999.999)
    record |= {"gather_ms": [9999999.999] * 3, "reduction_ms": [9999999.999] * 3}
    record |= {"passes": 1024, "extra_reductions": 1023}
    record |= {"collective_ms": [9999999.999] * 3, "places": {"forward": ["line", padding[:200]]}}
    nonfinite, figures = {"kind": "nonfinite", "parameter": padding}, {"kind": "figures", "layers": padding}
    for number in range(1_000_000):
        # Slow steps come as often as they are still kept.
        sampler.add(record | {"step": number, "end": 9999999.999 if number % 47 == 20 else 999999.999})
        if number % 5000 == 4999:
            sampler.release()
            file.write([*batch, plan, event, nonfinite, figures, span(padding)])
            batch.clear()
    assert 85e6 < file.path.stat().st_size < 100e6
    assert file.dropped.keys() == rank_file.ALLOWANCES.keys()
    file.path.unlink()


def test_ever_slower_steps_do_not_all_go_to_disk():
    written, sampler = [], sampling.Sampler(lambda record: written.append(record["step"]))
    for number in range(200_000):
        sampler.add(step(number, 0, end=100.0 * 1.3 ** max(number % 47 - 30, 0)))
    assert len(written) < 2000 + 2.2 * 200_000 / 47


def test_many_buckets_are_written_on_fewer_steps():
    for buckets in (1, 63, 64, 1000):
        kept = sum(sampling.keeps_buckets(number, buckets) for number in range(32, 2000))
        assert 0 < kept * buckets <= 64 * 2000
        assert (kept == 1968) == (buckets < 64)


def test_a_hung_disk_blocks_nobody_and_memory_stays_bounded(tmp_path, monkeypatch):
    stuck, freed = threading.Event(), threading.Event()
    write = rank_file.RankFile.write
    monkeypatch.setattr(rank_file.RankFile, "write", lambda *args: (stuck.set(), freed.wait(), write(*args)))
    monkeypatch.setattr(writer, "FLUSH_TIMEOUT", 0.05)
    one = recorder(tmp_path)
    try:
        one.emit(step(0))
        one.flush()
        assert stuck.wait(60)
        for _ in range(100_000):
            one.emit(span())
        one.emit(step(1))
    finally:
        monkeypatch.undo()
        freed.set()
    monkeypatch.setattr(writer, "FLUSH_TIMEOUT", 60)
    one.flush()
    assert len(records(tmp_path, "span")) <= writer.LIMITS["span"]
    assert len(records(tmp_path, "step")) == 2  # spans give way to steps
    assert records(tmp_path, "dropped")[-1]["counts"]["queue"] >= 80_000


def test_a_full_disk_warns_once_and_writing_resumes(tmp_path, monkeypatch, caplog):
    one = recorder(tmp_path)
    room = [25]

    def write(descriptor, data, write=os.write):
        if threading.current_thread().name != "gradhooks-telemetry":
            return write(descriptor, data)
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: room.pop()])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        one.emit({"kind": "plan", "plan": 0})
        for number in range(3):
            one.emit(step(number))
            one.flush()
    one.emit(step(3))
    one.flush()
    assert caplog.text.count("No space left on device") == 1
    torn, *whole = (tmp_path / "rank-0.jsonl").read_text().splitlines()
    assert len(torn) == 25
    assert [json.loads(line)["kind"] for line in whole] == ["start", "plan", "step", "dropped"]
    assert json.loads(whole[-1])["counts"] == {"disk": 3}
    assert one.stats()["steps"] == 4


def test_a_folder_that_cannot_be_made_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    first, second = recorder(tmp_path / "file" / "run"), recorder(tmp_path / "file" / "run")
    first.emit(step(0))
    assert caplog.text.count("cannot write telemetry") == 1
    assert first.stats()["steps"] == 1 and second.folder is None


def test_exit_flushes_once_and_torch_is_not_imported(tmp_path):
    script = f"""
import os, sys
from gradhooks.config import TelemetryConfig
from gradhooks.telemetry import Recorder, emit_all
one = Recorder(TelemetryConfig(dir={str(tmp_path)!r}), rank=0, world=1, run_id="run", clock_offset=0)
one.emit({step(2001)!r})
if os.fork() == 0:
    emit_all({span()!r})
    sys.exit()
os.wait()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [record["kind"] for record in records(tmp_path)] == ["start", "step"]


def test_stopping_flushes_and_ends_the_thread_and_a_record_starts_it_again(tmp_path):
    one = recorder(tmp_path)
    for number, emit in enumerate([one.emit, emit_all, one.emit]):
        emit(span(number))
        one.emit(step(2001 + number))  # the sampler holds it back
        assert len(writer_threads()) == 1
        stop_writer()
        assert not writer_threads()
        assert [r["kind"] for r in records(tmp_path)] == ["start", *["span", "step"] * (number + 1)]
    for idle in (stop_writer, flush_all, one.flush):
        idle()
        assert not writer_threads()


def test_records_that_race_with_stops_are_all_written_in_order(tmp_path):
    one = recorder(tmp_path)

    def emit():
        for number in range(3000):
            one.emit(span(number))
            os.sched_yield()

    emitter = threading.Thread(target=emit)
    emitter.start()
    while emitter.is_alive():
        stop_writer()
    stop_writer()
    assert [record["arg"] for record in records(tmp_path, "span")] == list(range(3000))


def test_a_stop_gives_up_on_a_hung_disk_and_what_follows_it_is_written(tmp_path, monkeypatch):
    stop_writer()
    entered, freed, written = (threading.Semaphore(0) for _ in range(3))
    write = rank_file.RankFile.write

    def slow_write(file, batch):
        entered.release()
        freed.acquire(timeout=60)
        write(file, batch)
        written.release()

    monkeypatch.setattr(rank_file.RankFile, "write", slow_write)
    monkeypatch.setattr(writer, "FLUSH_TIMEOUT", 0.05)
    one = recorder(tmp_path)
    one.emit(span(0))
    stop_writer()
    assert entered.acquire(timeout=60)
    one.emit(span(1))
    assert len(writer_threads()) == 1
    freed.release(2)
    assert written.acquire(timeout=60) and written.acquire(timeout=60)
    assert [record["arg"] for record in records(tmp_path, "span")] == [0, 1]


def test_with_no_thread_to_be_had_a_flush_writes(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    stop_writer()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    one = recorder(tmp_path)
    one.emit(step(0))
    stop_writer()
    assert len(records(tmp_path, "step")) == 1


def test_a_finalizer_may_emit_while_the_thread_is_being_started(tmp_path, monkeypatch):
    stop_writer()
    one, start = recorder(tmp_path), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (one.emit(span(1)), start(thread)))
    one.emit(span(0))
    assert len(writer_threads()) == 1
    stop_writer()
    assert [record["arg"] for record in records(tmp_path, "span")] == [0, 1]


def test_after_a_stop_exit_still_flushes_and_neither_a_fork_nor_shutdown_starts_a_thread(tmp_path):
    script = f"""
import atexit, os, sys, threading
from gradhooks.config import TelemetryConfig
from gradhooks.telemetry import Recorder, stop_writer
one = Recorder(TelemetryConfig(dir={str(tmp_path)!r}), rank=0, world=1, run_id="run", clock_offset=0)
one.emit({step(0)!r})
stop_writer()
one.emit({step(2001)!r})
if os.fork() == 0:
    one.flush()
    sys.exit(threading.active_count() - 1)
assert os.wait()[1] == 0
class Late:
    def __del__(self, emit=one.emit, stop=stop_writer):
        emit({span()!r})
        stop()
late = Late()
atexit._run_exitfuncs()
stop_writer()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert [record.get("step") for record in records(tmp_path)] == [None, 0, 2001]


def test_prometheus_serves_on_loopback_at_the_port_plus_the_local_rank(monkeypatch, caplog):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        recorder(prometheus_port=taken.getsockname()[1] - 1)
        assert "cannot serve Prometheus metrics on 127.0.0.1" in caplog.text
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
    wrappers = [recorder(rank=5, prometheus_port=port - 1) for _ in range(2)]
    for model, wrapper in enumerate(wrappers):
        wrapper.emit(step(0, model=model, end=100.0 * (1 + model)))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as page:
        samples = [
            s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples
        ]
    values = {(s.name, s.labels["rank"], s.labels["model"]): s.value for s in samples}
    assert values["gradhooks_step_seconds", "5", "1"] == pytest.approx(0.2)
    assert values["gradhooks_mean_step_seconds", "5", "1"] == pytest.approx(0.2)
    assert values["gradhooks_nonfinite_steps_total", "5", "1"] == 0
    assert values["gradhooks_exposed_ratio", "5", "0"] == pytest.approx(0.25)
    assert values["gradhooks_steps_total", "5", "0"] == 1
