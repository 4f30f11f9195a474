import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

from gradhooks.cli import app
from gradhooks.config import Config, combine, first_difference, load, plugins, to_dict
from gradhooks.errors import ConfigError

BUCKET = {"bytes": 4, "parameters": ["weight"], "split": None}


def plan_of(*buckets):
    return json.dumps({"format": 1, "strategy": "auto", "buckets": buckets})


PLUGIN = "class Halves:\n    def buckets(self, parameters, link): ...\n"


def test_the_argument_wins_over_the_environment_over_defaults(write, monkeypatch):
    text = 'overlap = false\n[strategy]\nname = "layer"\ndepth = 2\noptions = {a = 1, b = 1}'
    monkeypatch.setenv("GRADHOOKS_CONFIG", str(write("env.toml", text)))
    defaults = {"strategy": {"depth": 9, "bucket_size": 2048}}
    config = load({"strategy": {"name": "size", "options": {"b": 2}}}, defaults=defaults)
    strategy = config.strategy
    assert (config.overlap, strategy.name, strategy.depth, strategy.bucket_size) == (False, "size", 2, 2048)
    assert strategy.options == {"a": 1, "b": 2}
    assert load(Config(), defaults=defaults) == Config()
    assert combine(None, ["strategy.depth=3"])["overlap"] is False


def test_a_bad_file_in_the_environment_says_where_it_came_from(monkeypatch):
    monkeypatch.setenv("GRADHOOKS_CONFIG", "absent.toml")
    with pytest.raises(ConfigError, match="GRADHOOKS_CONFIG"):
        load()


def test_combine_keeps_only_what_was_given(write):
    settings = [
        "Codec.Rank = 2",
        "codec.rank=3",
        'strategy.groups=[["*.bias"]]',
        "strategy=groups",
        "codec.options.K=1",
    ]
    assert combine(write("a.yaml", "codec: {name: powersgd, rank: 1}"), settings) == {
        "codec": {"name": "powersgd", "rank": 3, "options": {"K": 1}},
        "strategy": {"name": "groups", "groups": [["*.bias"]]},
    }


@pytest.mark.parametrize(
    "setting", ["overlap", "=1", "overlap=perhaps", "strategy.groups=[[", "strategy.plan=absent"]
)
def test_bad_settings(setting):
    with pytest.raises(ConfigError, match="--set"):
        combine(None, [setting])


def test_a_plan_is_relative_to_its_config(write, monkeypatch, tmp_path):
    plan, other = write("job/plan.json", plan_of(BUCKET)), write("plan.json", plan_of(BUCKET))
    write("job/a.toml", 'strategy.plan = "plan.json"')
    monkeypatch.chdir(tmp_path)
    assert load("job/a.toml").strategy.plan == combine("job/a.toml", [])["strategy"]["plan"] == str(plan)
    assert combine("job/a.toml", ["strategy.plan=plan.json"])["strategy"]["plan"] == str(other)
    assert combine("job/a.toml", ["strategy.plan=none"])["strategy"]["plan"] is None


def test_first_difference():
    def difference(a, b):
        return first_difference(to_dict(load(a)), to_dict(load(b)))

    assert difference({"codec": "int8", "codec.rank": 1}, {}) == ("codec.name", "int8", "none")
    assert difference({"telemetry.dir": "a", "strategy.plan": "/a"}, {"strategy.plan": "/b"}) is None
    assert difference({"strategy.plan": "/a"}, {}) == ("strategy.plan", "/a", None)


def test_plugins_by_entry_point_and_by_reference(write, monkeypatch, tmp_path):
    write("halves_plugin.py", PLUGIN)
    write("halves-1.dist-info/METADATA", "Name: halves\nVersion: 1\n")
    write(
        "halves-1.dist-info/entry_points.txt", "[gradhooks.strategies]\nTwo-Halves = halves_plugin:Halves\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    name = load({"strategy": "two-halves"}).strategy.name
    assert plugins.resolve("strategy", name) is plugins.resolve("strategy", "halves_plugin:Halves")
    for kind, name, message in [
        ("strategy", "two_halfs", 'Did you mean "two_halves"'),
        ("strategy", "halves_plugin:Thirds", "no attribute 'Thirds'"),
        ("strategy", "no_such_module:Halves", "No module named"),
        ("codec", "halves_plugin:Halves", "is not a codec"),
    ]:
        with pytest.raises(ConfigError, match=message):
            plugins.resolve(kind, name)


def test_check_prints_the_config_and_warnings(write):
    path = write("a.yaml", "STRATEGY: {bucket_size: 25, depth: 2}\nwatchdog: {abort_after: 7200}")
    result = CliRunner().invoke(app, ["check", str(path)])
    printed = tomllib.loads(result.stdout)
    assert (printed["strategy"]["bucket_size"], printed["watchdog"]["abort_after"]) == ("25 B", "120 min")
    assert 'Did you mean "25 MiB"' in result.stderr
    assert 'strategy.depth: this has no effect while strategy.name is "auto"' in result.stderr
    result = CliRunner().invoke(app, ["check", str(path), "--json", "--set", "codec=fp16"])
    assert json.loads(result.stdout)["codec"]["name"] == "fp16"


@pytest.mark.parametrize(
    ("setting", "unused"),
    [
        ("strategy=auto", []),
        ("strategy=size", ["strategy.split_embeddings", "strategy.early_products"]),
        ("strategy.plan=plan.json", ["strategy.split_embeddings"]),
    ],
)
def test_check_knows_who_reads_a_key(write, monkeypatch, tmp_path, setting, unused):
    write("a.toml", "[strategy]\nsplit_embeddings = false\nearly_products = false")
    write("plan.json", plan_of(BUCKET))
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["check", "a.toml", "--set", setting])
    assert tomllib.loads(result.stdout)["strategy"]["early_products"] is False
    assert re.findall(r"(\S+): this has no effect", result.stderr) == unused


def test_check_fails_with_no_traceback_and_no_torch(write):
    write("beside_config.py", PLUGIN)
    path = write("a.toml", 'strategy = "beside_config:Halves"\ncodec = "beside_config:Absent"')
    command = [sys.executable, "-X", "importtime", "-m", "gradhooks", "check", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"{path}: codec.name: cannot load" in done.stderr
    assert "Traceback" not in done.stderr and " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (plan_of(BUCKET)[:-5], "cannot read this plan"),
        ("{}", "not a plan"),
        ('{"format": 2}', "format 2"),
        ('{"format": 1, "strategy": "auto", "buckets": {}}', "are not a list"),
        (plan_of("weight"), "not a plan"),
        (plan_of({"parameters": ["weight"]}), "not a plan"),
        (plan_of(BUCKET | {"parameters": "weight"}), "not a list of names"),
        (plan_of(BUCKET | {"parameters": [["weight"]]}), "not a list of names"),
        (plan_of(BUCKET | {"split": "columns"}), '"split" of bucket 0'),
        (plan_of(BUCKET | {"bytes": float("inf")}), "cannot read this plan"),
        (plan_of(BUCKET, BUCKET), "bucket 1 repeats the parameter 'weight'"),
    ],
)
def test_check_and_the_launchers_refuse_a_broken_plan(write, text, message):
    write("plan.json", text)
    path = write("a.toml", 'strategy.plan = "plan.json"')
    with pytest.raises(ConfigError, match=f"a.toml: strategy.plan: .*plan.json: .*{message}"):
        CliRunner().invoke(app, ["check", str(path)], catch_exceptions=False)
    with pytest.raises(ConfigError, match=message):
        combine(path, [])


@pytest.mark.parametrize(
    "key", ["strategy.plan", "strategy.groups", "telemetry.dir", "telemetry.prometheus_host"]
)
def test_half_of_a_surrogate_pair_is_refused(key):
    with pytest.raises(ConfigError, match=rf'{key}: "a\\ud83d" holds half of a surrogate pair'):
        load({key: "a\ud83d"})


def checked(path, encoding="utf-8"):
    command, env = [sys.executable, "-m", "gradhooks", "check", path], {"PYTHONIOENCODING": encoding}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    return done


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_check_prints_any_text_that_a_config_may_hold(write, encoding):
    folder = os.fsdecode(b"caf\xe9")
    write(f"{folder}/plan.json", plan_of(BUCKET))
    config = {
        "strategy.plan": "plan.json",
        "telemetry.dir": "\u65e5\x9b2J",
        "codec.options": {"\ud83d": "\x1b"},
    }
    done = checked(write(f"{folder}/a.json", json.dumps(config)), encoding)
    assert done.returncode == 0, done.stderr
    assert r"caf\udce9/plan.json" in done.stdout and r'{"\ud83d" = "\u001b"}' in done.stdout
    assert tomllib.loads(re.search("^dir = .*", done.stdout, re.MULTILINE)[0]) == {"dir": "\u65e5\x9b2J"}


@pytest.mark.parametrize(("text", "status"), [("overlap = 7", 2), ("strategy.depth = 2", 0)])
def test_checks_errors_and_warnings_hold_no_control_characters(write, text, status):
    done = checked(write("a\x1b[2J.toml", text))
    assert done.returncode == status and r"a\x1b[2J.toml" in done.stderr
