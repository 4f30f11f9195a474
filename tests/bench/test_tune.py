import subprocess
import sys
import tomllib
from collections import Counter

import pytest
from typer.testing import CliRunner

from gradhooks.cli import app
from gradhooks.config import Config, load, to_dict
from gradhooks.errors import ConfigError
from gradhooks.tune import choices
from gradhooks.tune.choices import BASELINE, Timing

# A DDP script with accumulation and an evaluation on one rank. It is slow unless the strategy is `layer`.
SCRIPT = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for step in range(int(sys.argv[1])):
    with model.no_sync():
        model(torch.randn(2, 4)).sum().backward()
    model(torch.randn(2, 4)).sum().backward()
    model.zero_grad()
    time.sleep(0 if model.config.strategy.name == "layer" else 0.15 * dist.get_rank())
    with open(f"seen-{dist.get_rank()}", "a") as seen:
        print(model.config.strategy.name, file=seen)
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(torch.randn(2, 4))
"""


def tune(folder, steps):
    (folder / "train.py").write_text(SCRIPT)
    options = ["--set", "strategy=single", "--set", "watchdog.warn_after=90", "--try", "strategy=layer"]
    command = [
        sys.executable,
        "-m",
        "gradhooks",
        "tune",
        *options,
        "--steps",
        "6",
        "--replace-ddp",
        "train.py",
        steps,
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_ranks_switch_together_and_the_best_config_is_written(tmp_path):
    done = tune(tmp_path, "100000")
    assert done.returncode == 0, done.stdout + done.stderr
    expected = ["single"] * (8 + 3) + ["layer"] * (2 + 6) + ["single"] * (2 + 3)
    assert [(tmp_path / f"seen-{rank}").read_text().split() for rank in (0, 1)] == [expected, expected]
    assert "Best: strategy=layer" in done.stdout
    written = tomllib.loads((tmp_path / "tuned.toml").read_text())
    assert written == {"strategy": {"name": "layer"}, "watchdog": {"warn_after": "90 s"}}


@pytest.mark.slow
def test_a_script_that_ends_too_soon_writes_nothing(tmp_path):
    done = tune(tmp_path, "2")
    assert done.returncode == 2 and "of the 24 steps needed" in done.stderr, done.stderr
    assert not (tmp_path / "tuned.toml").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "tuned.toml exists"),
        ("--out tuned.txt", "ends in .toml"),
        ("--out absent/tuned.toml", "not a folder"),
        ("--force --try strategy=sise", 'Did you mean "size"'),
        ("--force --try strategy=groups", "needs patterns"),
    ],
)
def test_bad_requests_are_refused_before_the_script_starts(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("open('started', 'w')")
    (tmp_path / "tuned.toml").write_text("mine")
    with pytest.raises(ConfigError, match=message):
        CliRunner().invoke(app, ["tune", *arguments.split(), "train.py"], catch_exceptions=False)
    assert (tmp_path / "tuned.toml").read_text() == "mine" and not (tmp_path / "started").exists()


def test_the_usual_choices_are_exact_and_equally_timed():
    configs = choices.distinct(Config(), choices.EXACT)
    assert "strategy=auto" not in configs  # it is the config as given
    assert all(config.codec.name == "none" for config in configs.values())
    schedule = choices.schedule(configs, 10)
    assert Counter(step.choice for step in schedule if step.timed) == dict.fromkeys(configs, 10)
    assert len(schedule) == 122


def test_a_steps_time_is_the_slowest_ranks():
    ranks = [{"a": [1, 9, 1], "b": [1]}, {"a": [5, 1, 7], "b": [1]}]
    assert choices.timings(ranks) == {"a": Timing(3, 6, 7, 8)}


def test_noise_does_not_win():
    measured = {
        BASELINE: Timing(10, 99.5, 100, 101),
        "tiny": Timing(10, 99, 99, 99),
        "noisy": Timing(10, 70, 80, 120),
    }
    assert choices.winner(measured) == BASELINE
    assert choices.winner(measured | {"clear": Timing(10, 89, 90, 91)}) == "clear"


def test_the_file_keeps_the_users_plan_unless_a_strategy_won():
    given = {"strategy": {"plan": "/mine.json"}}
    used = to_dict(load({"strategy": {"plan": "/copy.json", "bucket_size": 2048}}))
    assert choices.settings_to_write(given, used, "codec=bf16") == {
        "strategy": {"plan": "/mine.json", "bucket_size": 2048},
        "codec": {"name": "bf16"},
    }
    assert choices.settings_to_write(given, used, "strategy=size")["strategy"] == {
        "name": "size",
        "bucket_size": 2048,
    }
