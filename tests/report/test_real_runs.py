"""The report on what real ranks recorded."""

import shutil
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import gradhooks
from gradhooks.report.summary import summarize
from gradhooks.telemetry import flush_all
from tests.report.test_trace import assert_nested, export, slices

FIXTURE = Path(__file__).parent / "format-1"


class Net(nn.Module):
    def __init__(self, pause):
        super().__init__()
        self.first, self.last, self.pause = nn.Linear(16, 16), nn.Linear(16, 1), pause
        self.register_buffer("scale", torch.ones(1))  # so that forward waits for a broadcast

    def forward(self, x):
        hidden = self.first(x) * self.scale
        self.pause("forward")
        hidden.register_hook(lambda _: self.pause("backward"))
        return self.last(hidden)


def train(rank, world, folder, late_rank, phase, steps=30):
    def pause(now):
        if (rank, now) == (late_rank, phase):
            time.sleep(0.03)

    model = gradhooks.DataParallel(Net(pause), config={"telemetry": {"dir": str(folder)}})
    for _ in range(steps):
        pause("before_forward")
        model(torch.ones(4, 16)).sum().backward()
    flush_all()
    return model.stats()


@pytest.mark.parametrize(("rank", "phase"), [(0, "backward"), (1, "before_forward"), (2, "forward")])
def test_30_ms_of_sleep_on_one_rank_of_three_names_it(run, tmp_path, rank, phase):
    stats = run(3, train, tmp_path, rank, phase)
    data = summarize(tmp_path).to_json()
    assert (data["ranks"], data["steps"], data["straggler"]) == (3, 30, rank)
    assert data["lateness"]["phase"] == phase
    assert max(range(3), key=lambda r: stats[r][f"{phase}_ms"]) == rank
    assert stats[0].keys() - {"buckets", "bytes"} <= data.keys()


def test_with_no_sleep_no_rank_is_named(run, tmp_path):
    run(3, train, tmp_path, None, None, steps=60)
    data = summarize(tmp_path).to_json()
    assert (data["steps"], data["straggler"], data["notes"]) == (60, None, [])
    assert_nested(export(tmp_path))


def test_a_format_1_folder_still_reads(tmp_path, command):
    """Two ranks of the benchmark's transformer on a 2 Gbit/s link. Never record this folder again."""
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    code, out, _ = command(run)
    assert code == 0 and "the tied embedding" in out and "--set strategy.name=auto" in out
    data = summarize(run).to_json()
    assert (data["ranks"], data["straggler"], data["notes"]) == (2, None, [])
    assert data["link_bits_per_s"] == pytest.approx(2e9, rel=0.2)
    trace = export(run)
    assert len(slices(trace, "backward")) == 2 * data["steps"]
    assert [span["args"] for span in slices(trace, "load batch")] == [{"arg": 30}] * 2
    assert (data["steps"], round(data["step_ms"]), round(data["exposed_ms"])) == (45, 604, 184)
    assert_nested(trace)
