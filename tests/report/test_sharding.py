"""What the report says that `optimizer.shard` would save."""

import pytest

from gradhooks.report.advice import SHARDING
from gradhooks.report.replay import NoPrediction, Scenario
from gradhooks.report.summary import summarize
from tests.report.generated import MIB, Job, append

WEIGHTS = sum(nbytes for _, nbytes, _ in Job().parameters)


def run(folder, optimizer_ms, division="values", **options):
    times = {"optimizer_ms": optimizer_ms, "input_ms": 0.0}
    Job(ranks=4, work_ms=(optimizer_ms, 120.0, 240.0), fields=lambda *_: times, **options).write(folder)
    sizes = {"weight_bytes": WEIGHTS, "state_bytes": 2 * WEIGHTS}
    append(folder, 0, {"kind": "optimizer", "model": 0, "name": "AdamW", **sizes, "division": division})
    return folder


def test_a_slow_update_on_a_fast_link_is_worth_sharding(tmp_path):
    data = summarize(run(tmp_path, 200.0, gbit=100)).to_json()
    sharding = data["sharding"]
    assert sharding["advised"] and data["change"] == SHARDING
    assert data["step_ms"] - sharding["step_ms"] == pytest.approx(125, abs=5)  # 150, less its own work
    assert sharding["saved_memory_bytes"] == pytest.approx(3 * WEIGHTS * 3 / 4, abs=MIB)
    assert any(
        line.startswith("Sharding: --set optimizer.shard=true --set optimizer.ov") for line in data["verdict"]
    )


def test_a_quick_update_is_not(tmp_path):
    data = summarize(run(tmp_path, 2.0, gbit=100)).to_json()
    assert not data["sharding"]["advised"] and "Sharding" not in " ".join(data["verdict"])


def test_whole_tensors_are_all_reduced_and_gathered_which_a_slow_link_pays_for(tmp_path):
    values, tensors = (
        summarize(run(tmp_path / each, 20.0, each)).to_json() for each in ("values", "tensors")
    )
    assert tensors["sharding"]["step_ms"] > values["sharding"]["step_ms"] + 50
    at_once = summarize(tmp_path / "values", Scenario({"optimizer.shard": True})).asked[0]
    assert at_once.step_ms > values["sharding"]["step_ms"] + 20


def test_an_optimizer_that_cannot_be_sharded_gets_no_advice(tmp_path):
    assert summarize(run(tmp_path, 200.0, None)).to_json()["sharding"] is None
    with pytest.raises(NoPrediction, match="refuses the run's optimizer"):
        summarize(tmp_path, Scenario(SHARDING))
