import io
import json
from collections import defaultdict

import pytest

from gradhooks.report import trace
from gradhooks.report.reading import read
from tests.report.generated import EPOCH, Job, append


def export(path):
    file = io.StringIO()
    trace.write_trace(read(path), file)
    return json.loads(file.getvalue())


def slices(data, name=None):
    return [e for e in data["traceEvents"] if e["ph"] == "X" and name in (None, e["name"])]


def span(name, start, duration_ms, arg=None):
    return dict(kind="span", name=name, arg=arg, time=EPOCH + start, duration_ms=duration_ms, thread="main")


def assert_nested(data):
    """Perfetto's rule: two slices of a track are apart, or one lies within the other."""
    tracks = defaultdict(list)
    for event in sorted(slices(data), key=lambda e: (e["ts"], -e["dur"])):
        ends = tracks[event["pid"], event["tid"]]
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert event["ts"] >= 0 and event["dur"] >= 0
        assert not ends or event["ts"] + event["dur"] <= ends[-1]
        ends.append(event["ts"] + event["dur"])
    named = {(e["pid"], e["tid"]) for e in data["traceEvents"] if e["name"] == "thread_name"}
    assert tracks.keys() == named and all(event["pid"] > 0 for event in data["traceEvents"])


def test_hosts_whose_clocks_differ_share_one_clock(tmp_path):
    Job(steps=5, clock_offsets={1: 3600.0, 2: -0.25}).write(tmp_path)
    append(tmp_path, 1, span("load", 1 - 3600, 2))
    data = export(tmp_path)
    ends = [e["ts"] + e["dur"] for e in slices(data, "bucket 13") if e["args"]["step"] == 4]
    assert len(ends) == 3 and max(ends) - min(ends) <= 2
    assert slices(data, "load")[0]["ts"] == pytest.approx(1e6, abs=2)
    assert data["otherData"]["complete"] and len(slices(data, "wait")) == 15
    assert_nested(data)


def test_spans_nest_and_those_that_straddle_get_another_track(tmp_path):
    spans = span("inner", 0.002, 3, arg=7), span("outer", 0.001, 10), span("straddles", 0.008, 10)
    append(Job(ranks=1, steps=1).write(tmp_path), 0, *spans)
    data = export(tmp_path)
    [inner], [outer], [straddles] = (slices(data, span["name"]) for span in spans)
    assert inner["tid"] == outer["tid"] != straddles["tid"] and inner["args"] == {"arg": 7}
    assert_nested(data)


def test_a_large_run_keeps_its_first_and_last_steps_for_every_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_STEP_EVENTS", 1000)
    data = export(Job().write(tmp_path))
    assert len(slices(data)) <= 1000 and not data["otherData"]["complete"]
    assert len(slices(data, "step 0")) == len(slices(data, "step 59")) == 3
