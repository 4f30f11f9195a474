import json
from dataclasses import replace

import numpy as np
import pytest

from gradhooks.report.buckets import fit_link, shared_time
from gradhooks.report.summary import summarize
from tests.report.generated import MIB, SMALL, Job, append, late, transformer


def report(job, path):
    return summarize(job.write(path)).to_json()


def test_the_verdict_comes_first_and_names_the_tied_embedding(tmp_path, command):
    code, out, _ = command(Job(ranks=2).write(tmp_path))
    lines = out.splitlines()
    assert code == 0 and lines[0].startswith("Exposed communication is 22% of a step")
    assert "the tied embedding embed.weight" in lines[1]
    assert "--set strategy.name=auto" in lines[2]
    assert "predictions" in out and "were within 15% of measured" in out
    assert (tmp_path / "report.html").exists() and (tmp_path / "trace.json").exists()


def test_json_holds_the_figures_of_the_simulation(tmp_path, command):
    data = json.loads(command(Job(ranks=2, noise_ms=0.01).write(tmp_path), "--json")[1])
    wire = 24 * MIB * 8 / 1.9e6 + 0.4 + 0.5
    assert (data["ranks"], data["steps"], data["straggler"], data["healthy"]) == (2, 60, None, False)
    assert data["exposed_ms"] == pytest.approx(wire, abs=0.1)
    assert data["step_ms"] == pytest.approx(380 + wire, abs=0.1)
    assert data["floor_ms"] == pytest.approx(380, abs=0.1)
    assert data["link_bits_per_s"] == pytest.approx(2e9, rel=0.01)
    assert (data["culprit"]["bucket"], data["culprit"]["parameter"]) == (13, "embed.weight")


def test_a_healthy_job_is_told_so(tmp_path, command):
    out = command(Job(parameters=SMALL).write(tmp_path))[1]
    assert out.startswith("This job is healthy") and "--set" not in out


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize(("rank", "phase"), [(0, "before_forward"), (1, "forward"), (2, "backward")])
def test_a_late_rank_is_named_with_its_phase_and_kept_apart_from_the_wire(tmp_path, rank, phase, broadcast):
    job = Job(parameters=SMALL, delay=late(rank, rank), broadcast=broadcast, clock_offsets={1: 3600.0})
    data = report(job, tmp_path)
    assert data["straggler"] == rank and data["lateness"]["phase"] == phase
    assert data["lateness"]["late_ms"] == pytest.approx(30, abs=3)
    assert data["late_ms"] == pytest.approx(30, abs=3) and data["wire_ms"] < 3


def test_noise_names_no_rank(tmp_path):
    for ranks, steps in [(2, 40), (3, 12), (3, 41), (4, 200), (64, 30)]:
        data = report(Job(ranks, steps, SMALL, noise_ms=25), tmp_path / f"{ranks}-{steps}")
        assert data["straggler"] is None and data["cause"] in ("healthy", "uneven", "input")


def test_a_slow_node_among_many_names_all_its_ranks(tmp_path):
    job = Job(
        32, parameters=SMALL, delay=lambda _, rank: [0, 0, 30 + 5 * (rank == 9) if rank // 4 == 2 else 0]
    )
    data = report(job, tmp_path)
    assert (data["lateness"]["rank"], data["lateness"]["also_late"]) == (9, [8, 10, 11])
    figures = {each["rank"]: each["late_ms"] for each in data["late_ranks"]}
    assert figures == pytest.approx({8: 30, 9: 35, 10: 30, 11: 30}, abs=1)


def test_the_latest_rank_does_not_hide_another(tmp_path):
    data = report(Job(parameters=SMALL, delay=lambda _, rank: [0, 40 * rank, 0]), tmp_path)
    assert [(each["rank"], round(each["late_ms"], -1)) for each in data["late_ranks"]] == [(2, 80), (1, 40)]


def test_a_rank_that_pauses_now_and_then_is_named(tmp_path):
    data = report(Job(steps=200, parameters=SMALL, delay=late(0, 0, ms=900, every=10)), tmp_path)
    assert data["straggler"] == 0 and any("on 10% of steps" in line for line in data["verdict"])


def test_a_gradient_that_holds_back_the_other_buckets_is_blamed(tmp_path):
    data = report(Job(parameters=[("unused.bias", 512, 1.0), *transformer()[:-1]]), tmp_path)
    assert data["culprit"]["parameter"] == "unused.bias" and data["culprit"]["held_back"] >= 10


def test_overlap_that_is_off_is_the_change_to_make(tmp_path):
    job = Job(parameters=transformer()[:-1], config={"overlap": False})
    assert report(job, tmp_path)["change"] == {"overlap": True}


def test_one_rank_gets_a_plain_answer(tmp_path, command):
    assert command(Job(ranks=1).write(tmp_path))[1].startswith("This job has one rank")


@pytest.mark.parametrize(
    ("options", "change"),
    [
        (["--link", "500mbit"], dict(gbit=0.5)),
        (["--link", "25 Gbit/s"], dict(gbit=25)),
        (["--ranks", "48"], dict(ranks=48)),
        (["--link", "1gbit", "--codec", "fp16"], dict(gbit=1, sent=0.5)),
        (["--set", "overlap=false"], dict(config={"overlap": False})),
        (["--strategy", "single"], dict(parameters=[("all", 48 * MIB + 4096, 1.0)])),
    ],
)
def test_a_prediction_matches_a_simulation_of_that_case(tmp_path, command, options, change):
    job = Job(steps=30)
    [prediction] = json.loads(command(job.write(tmp_path / "a"), "--json", *options)[1])["predictions"]
    truth = report(replace(job, **change), tmp_path / "b")
    assert prediction["step_ms"] == pytest.approx(truth["step_ms"], rel=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--link", "fast"], "is not a rate"),
        (["--strategy", "sizes"], 'Did you mean "size"'),
        (["--set", "transport=collective"], "transport is not predicted"),
        (["--codec", "mine:Codec"], "is not known"),
        (["--attempt", "3"], "has 1 attempt"),
        (["--wrapper", "3"], "are [0]"),
    ],
)
def test_bad_options_name_the_cause(tmp_path, command, options, message):
    code, _, errors = command(Job(steps=6).write(tmp_path), *options)
    assert code == 2 and message in errors


def test_two_runs_are_compared(tmp_path, command):
    slow = Job().write(tmp_path / "slow")
    fast = Job(sent=0.5, config={"strategy": {"name": "per_parameter"}, "codec": "bf16"}).write(
        tmp_path / "fast"
    )
    out = command(slow, fast)[1]
    assert out.startswith("B is 1.16 times as fast as A") and "on the wire" in out.splitlines()[0]
    assert json.loads(command(slow, fast, "--json")[1])["differences"] == {"codec.name": ["none", "bf16"]}
    assert command(fast, slow)[1].startswith("B is slower than A")
    assert "within noise" in command(slow, Job(steps=50).write(tmp_path / "same"))[1]


def test_a_key_that_an_earlier_release_lacked_is_no_difference(tmp_path, command):
    earlier, later = Job().write(tmp_path / "earlier"), Job().write(tmp_path / "later")
    for file in earlier.glob("rank-*.jsonl"):
        records = [json.loads(line) for line in file.read_text().splitlines()]
        del next(each for each in records if each["kind"] == "model")["config"]["strategy"]["early_products"]
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert json.loads(command(earlier, later, "--json")[1])["differences"] == {}


def test_buckets_in_flight_together_share_the_link():
    shares = shared_time(np.array([0.0, 2.0, 20.0, 25.0]), np.array([10.0, 6.0, 21.0, 25.0]))
    assert shares.tolist() == [8, 2, 1, 0]


def test_the_fit_recovers_latency_and_rate():
    sizes = [1024, 4096, 4 * MIB, 20 * MIB]
    link = fit_link(sizes, [0.7 + size * 4e-6 for size in sizes], usual_latency_ms=0.1)
    assert (link.latency_ms, link.ms_per_byte) == pytest.approx((0.7, 4e-6))


@pytest.mark.parametrize(
    ("config", "fits", "obstacle"),
    [
        ({}, False, "The gradients are true float32. Under autocast"),
        ({"strategy": {"compact": False}}, True, "since strategy.compact is false"),
        ({"strategy": {"name": "per_parameter"}}, True, "since only the strategy auto uses the compact hop"),
    ],
)
def test_the_report_says_what_keeps_a_slow_link_from_sending_less(tmp_path, config, fits, obstacle):
    job = Job(gbit=0.5, config=config)
    job.write(tmp_path)
    for rank in range(job.ranks) if fits else ():
        *_, profile = job._preamble(rank)
        for parameter in profile["parameters"][1:-1]:
            parameter["fits"] = "bfloat16"
        append(tmp_path, rank, profile | {"step": 30})
    data = summarize(tmp_path).to_json()
    [line] = [line for line in data["verdict"] if line.startswith("Bytes: ")]
    assert data["savings"]["saved_bytes"] == 0 and obstacle in line
    assert ("The largest is embed.weight." in line) == fits
