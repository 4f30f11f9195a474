"""The report on what real ranks recorded."""

import shutil
from pathlib import Path

import pytest

from gradhooks.report.summary import summarize
from tests.report.test_trace import assert_nested, export, slices
from tests.report.troubles import NAN_STEP, TROUBLES, found, noise, train, train_over_a_slow_link

FIXTURE = Path(__file__).parent / "format-1"
UNITS = (0.02, 0.06, 0.18)
ON_CUDA_TOO = (
    "slow loader",
    "one rank saves, then a barrier",
    "slow optimizer, then an all-reduce",
    "NaN input",
)


def check(results, folder, trouble):
    data, truth = summarize(folder).to_json(), TROUBLES[trouble]
    said = found(data)
    assert said._replace(doing=truth.doing and said.doing) == truth, data["verdict"]
    for stats, clock_ms, _ in results:
        assert data["mean_step_ms"] == pytest.approx(clock_ms, rel=0.1)
        if stats is not None:
            assert stats["mean_step_ms"] == pytest.approx(clock_ms, rel=0.1)
            assert stats.keys() - {"buckets", "bytes"} <= data.keys()
    assert data["evaluation_ms"] > 0 or "validation" not in trouble
    assert not data["nonfinite"] or data["nonfinite"]["step"] == NAN_STEP
    assert_nested(export(folder))


def plant_and_check(run, device, tmp_path, trouble, kind="gradhooks"):
    """A busy machine's own pauses can be the larger trouble. Only if the clock shows some, plant more."""
    for unit in UNITS:
        folder = tmp_path / str(unit)
        results = run(2, train, device, folder, trouble, unit=unit, steps=28, kind=kind)
        try:
            return check(results, folder, trouble)
        except AssertionError:
            if noise(results) < unit / 2 or unit == UNITS[-1]:
                raise


# A loaded machine makes pauses of its own, so whether a job with no trouble is healthy is for the benchmark.
@pytest.mark.parametrize("trouble", [name for name in TROUBLES if name not in ("none", "slow link")])
@pytest.mark.slow
def test_a_planted_trouble_gets_its_cause_rank_and_phase(run, tmp_path, trouble):
    plant_and_check(run, "cpu", tmp_path, trouble)


@pytest.mark.slow
def test_a_slow_link_is_communication(namespaces, tmp_path):
    check(train_over_a_slow_link(2, tmp_path, unit=0.02, steps=28), tmp_path, "slow link")


@pytest.mark.gpu
@pytest.mark.parametrize("trouble", ON_CUDA_TOO)
def test_a_devices_clock_finds_it_too(run_nccl, tmp_path, trouble):
    plant_and_check(run_nccl, "cuda", tmp_path, trouble)


# benchmarks/report_accuracy.py runs every trouble under every kind of wrapper.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "trouble"),
    [
        ("ddp", "slow rank"),
        ("ddp", "NaN input"),
        ("fsdp2", "one rank pauses"),
        ("fsdp2", "slow loader"),
        ("by hand", "slow optimizer, then an all-reduce"),
    ],
)
def test_a_watched_job_gets_the_same_cause(run_on, tmp_path, kind, trouble, device):
    def run(world, function, _, *args, **kwargs):
        return run_on(world, function, *args, **kwargs)

    plant_and_check(run, device, tmp_path, trouble, kind)


def test_with_no_trouble_no_rank_is_named(run, tmp_path):
    run(3, train, "cpu", tmp_path, "none", unit=0.005, steps=60)
    data = summarize(tmp_path).to_json()
    assert (data["steps"], data["straggler"], data["nonfinite"], data["notes"]) == (60, None, None, [])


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
    assert (data["steps"], round(data["step_ms"]), round(data["exposed_ms"])) == (45, 604, 154)
    assert_nested(trace)
