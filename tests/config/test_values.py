import datetime
import json
import math
import re
import warnings
from pathlib import Path

import pytest

from gradhooks.config import (
    CodecConfig,
    Config,
    ConfigWarning,
    StrategyConfig,
    TelemetryConfig,
    WatchdogConfig,
    load,
    to_dict,
)
from gradhooks.config.layers import dotted
from gradhooks.config.schema import KEYS
from gradhooks.errors import ConfigError

MIB = 1 << 20


def test_the_manual_lists_every_key_with_its_default():
    manual = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", manual, re.MULTILINE))
    assert list(rows) == list(KEYS)
    stated = {key: default.strip("`") for key, default in rows.items() if default.startswith("`")}
    assert load(stated) == Config()
    assert not any(value for key, value in dotted(to_dict(Config())).items() if key not in stated)


def test_fields_keep_their_positions():
    strategy = StrategyConfig("layer", 2048, 3, (("a",),), False, "/plan.json", {"k": 1})
    sections = (
        CodecConfig("int8", 64, 2, {}),
        TelemetryConfig(False, "d", 9000, "::1"),
        WatchdogConfig(1, 2, 3),
    )
    assert Config("collective", False, strategy, *sections) == load(
        {
            "transport": "collective",
            "overlap": False,
            "strategy": {"name": "layer", "bucket_size": 2048, "depth": 3, "groups": "a"}
            | {"split_embeddings": False, "plan": "/plan.json", "options": {"k": 1}},
            "codec": {"name": "int8", "block_size": 64, "rank": 2},
            "telemetry": {"enabled": False, "dir": "d", "prometheus_port": 9000, "prometheus_host": "::1"},
            "watchdog": {"warn_after": 1, "abort_after": 2, "check_weights_every": 3},
        }
    )


@pytest.mark.parametrize(
    ("key", "spellings", "expected"),
    [
        (
            "strategy.bucket_size",
            ["4MiB", "4 mb", " 4 M ", "4096 KiB", 4 * MIB, "4194304", "4,194,304"],
            4 * MIB,
        ),
        ("strategy.bucket_size", ["0.5 MiB", ".5mb", 524288.0, "524_288 bytes"], MIB // 2),
        ("watchdog.warn_after", [90, "90", "90 s", "1.5 MIN", "1m 30s", datetime.timedelta(seconds=90)], 90),
        ("watchdog.warn_after", ["500ms", 0.5], 0.5),
        ("watchdog.abort_after", ["never", "Off", False, None, math.inf], "never"),
        ("watchdog.check_weights_every", [0, "never"], 0),
        ("overlap", [False, "False", "NO", "off", 0], False),
        ("transport", ["Shared-Memory", "shared memory", "SHARED_MEMORY"], "shared_memory"),
        ("strategy.name", ["Per-Parameter"], "per_parameter"),
        ("strategy.name", ["my.Module:Class"], "my.Module:Class"),
        ("codec.name", ["None", None, "off"], "none"),
        ("codec.name", ["BF16", "bfloat16"], "bf16"),
        ("codec.rank", [8, "8", 8.0], 8),
        ("telemetry.dir", ["Runs/First"], "Runs/First"),
    ],
)
def test_spellings(key, spellings, expected):
    for spelling in spellings:
        assert dotted(to_dict(load({key: spelling})))[key] == expected, spelling


@pytest.mark.parametrize(
    "groups", [[["A.*"], ["b"]], ["A.*", "b"], "A.*, b", {"first": ["A.*"], "second": "b"}]
)
def test_groups(groups):
    assert load({"strategy": {"name": "groups", "groups": groups}}).strategy.groups == (("A.*",), ("b",))


def test_keys_in_any_case_and_shorthands():
    config = load(
        {"Strategy": {"Bucket-Size": "1 MiB", "OPTIONS": {"Keep": 1}}, "CODEC": "int8", "telemetry": False}
    )
    assert config.strategy == StrategyConfig(bucket_size=MIB, options={"Keep": 1})
    assert (config.codec.name, config.telemetry.enabled) == ("int8", False)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"stratgy": {"name": "size"}}, 'stratgy: unknown key. Did you mean "strategy"'),
        (
            {"strategy": {"buckt_size": 1}},
            'strategy.buckt_size: unknown key. Did you mean "strategy.bucket_size"',
        ),
        ({"bucket_cap_mb": 25}, 'Did you mean "strategy.bucket_size"'),
        ({"compression": "int8"}, 'Did you mean "codec"'),
        ({"codec": {"type": "int8"}}, 'Did you mean "codec.name"'),
        ({"zzz": 1}, "at the top are transport, overlap, reduce_dtype, strategy, codec, telemetry"),
        ({"codec": {"overlap": True}}, "above the first section"),
        ({"strategy": "sise"}, 'strategy.name: "sise" is not a strategy. Did you mean "size"'),
        ({"codec": "int4"}, 'Did you mean "int8"'),
        ({"transport": "shared"}, 'Did you mean "shared_memory"'),
        ({"overlap": "ture"}, 'Did you mean "true"'),
        ({"strategy.bucket_size": "4 Mbb"}, 'Did you mean "4 MiB"'),
        ({"strategy.bucket_size": 0.5}, 'Did you mean "0.5 MiB"'),
        ({"strategy.bucket_size": "1,500 KiB"}, "not a size"),
        ({"strategy.bucket_size": -1}, "from 1 B"),
        ({"strategy.bucket_size": True}, "not a size"),
        ({"strategy.bucket_size": math.nan}, "not a size"),
        ({"strategy.bucket_size": 10**5000}, "this number is not a size"),
        ({"watchdog.abort_after": 0}, "never"),
        ({"watchdog.abort_after": "5 parsecs"}, "not a duration"),
        ({"watchdog": 5}, "this is a section"),
        ({"codec.rank": 0}, "from 1 to"),
        ({"codec.rank": 2.5}, "whole number"),
        ({"telemetry.dir": 1.10}, "in quotes"),
        ({"telemetry.dir": "runs\new"}, "backslash"),
        ({"codec.options": {"f": print}}, "codec.options"),
        ({"overlap": True, "Overlap": False}, "given twice"),
        ({"strategy.name": "size", "strategy": {"name": "single"}}, "given twice"),
        ({"strategy": "groups"}, "needs patterns"),
        ({"strategy": {"name": "groups", "groups": [[]]}}, "list of patterns"),
        ({"watchdog": {"warn_after": "2 min", "abort_after": "1 min"}}, "later than watchdog.abort_after"),
        (["overlap"], "a table of keys"),
        (Config(transport="carrier pigeon"), "not a valid choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(data, message):
    with pytest.raises(ConfigError, match=message):
        load(data)


def test_all_errors_come_at_once():
    with pytest.raises(ConfigError, match=r"overlap.*\n.*codec\.rank"):
        load({"overlap": 7, "codec": {"rank": "x"}})


def test_a_small_bare_size_warns_once():
    with pytest.warns(ConfigWarning, match='Did you mean "25 MiB"'):
        config = load({"strategy.bucket_size": 25})
    with warnings.catch_warnings(action="error"):
        assert load(config) == load({"strategy.bucket_size": "25 B"})


def test_groups_without_their_strategy_warn():
    with pytest.warns(ConfigWarning, match="no effect"):
        load({"strategy.groups": ["a"]})


def test_an_early_abort_brings_the_default_warning_forward():
    assert load({"watchdog.abort_after": "10 s"}).watchdog.warn_after == 5
    assert load({"watchdog.warn_after": "never"}).watchdog.abort_after == 600


def test_never_is_valid_json():
    config = load({"watchdog.abort_after": "never"})
    assert load(json.loads(json.dumps(to_dict(config), allow_nan=False))) == config
