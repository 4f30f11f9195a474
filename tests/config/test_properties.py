import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gradhooks.config import CodecConfig, Config, StrategyConfig, WatchdogConfig, load, to_dict, writing
from gradhooks.config.schema import KEYS, SECTIONS
from gradhooks.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::gradhooks.config.ConfigWarning")
quick = settings(deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))

words = st.text("abz019*.[]_-:#\"'\\é", min_size=1, max_size=8)
blanks = st.text('a \t\n\r\xa0\x85\u2028#"', max_size=6)
configs = st.builds(
    Config,
    overlap=st.booleans(),
    strategy=st.builds(
        StrategyConfig,
        bucket_size=st.integers(1, 1 << 40),
        groups=st.lists(st.lists(words, min_size=1, max_size=2).map(tuple), max_size=2).map(tuple),
    ),
    codec=st.builds(
        CodecConfig,
        name=st.sampled_from(["none", "int8", "a.b:C"]),
        options=st.dictionaries(
            words, words | blanks | st.just("1e3") | st.integers(-9, 9) | st.floats(-1e20, 1e20), max_size=3
        ),
    ),
    watchdog=st.builds(
        WatchdogConfig,
        warn_after=st.floats(1e-6, 600),
        abort_after=st.floats(600, 1e6) | st.just(float("inf")),
    ),
)
keys = st.sampled_from([*KEYS, *SECTIONS, "name", "options"]) | st.text(max_size=5) | st.integers()
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.text("0123e.,_- mibs"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
fragments = [
    *KEYS,
    *"[]{}:=,\"'#&*!|>-?\t\n\\\xa0\x85",
    ": ",
    " = ",
    "\n  ",
    "<<",
    "a",
    "1",
    "!!int ",
    "!!set ",
    "4 mb",
]


@settings(quick, max_examples=50)
@given(config=configs)
def test_what_is_written_reads_back_the_same(write, config):
    for suffix in (".toml", ".yaml", ".json"):
        assert load(write(f"a{suffix}", writing.dumps(to_dict(config), suffix))) == config


@settings(quick, max_examples=200)
@given(key=keys, value=anything)
def test_any_data_gives_a_config_that_ranks_can_share_or_a_config_error(key, value):
    try:
        config = load({key: value})
    except ConfigError as error:
        assert str(error).startswith("config: ")
    else:
        assert load(json.loads(json.dumps(to_dict(config), allow_nan=False))) == config


@settings(quick, max_examples=200)
@given(content=st.binary(max_size=20) | st.lists(st.sampled_from(fragments), max_size=12).map("".join))
def test_any_file_gives_a_config_or_a_config_error(write, content):
    for name in ("a.toml", "a.yaml", "a.json"):
        with contextlib.suppress(ConfigError):
            assert isinstance(load(write(name, content)), Config)
