import datetime
import json
import math
import warnings

import pytest

from gradhooks.config import Config, ConfigWarning, StrategyConfig, load, to_dict
from gradhooks.config.keys import PARSERS
from gradhooks.config.layers import dotted
from gradhooks.errors import ConfigError

MIB = 1 << 20


def test_every_key_of_the_schema_has_a_parser():
    assert list(dotted(to_dict(Config()))) == list(PARSERS)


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
