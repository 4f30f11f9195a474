"""Strategies and plans, with no ranks."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradhooks.config import StrategyConfig
from gradhooks.errors import ConfigError
from gradhooks.plan import Plan
from gradhooks.strategies import Link, ParameterInfo, Strategy, auto, make_plan
from gradhooks.strategies.cost import finish_time

PARAMETERS = [
    ParameterInfo(name, nbytes)
    for name, nbytes in [
        ("head.bias", 10),
        ("head.weight", 500),
        ("body.1.weight", 60),
        ("body.0.bias", 10),
        ("body.0.weight", 60),
    ]
]
NAMES = [parameter.name for parameter in PARAMETERS]


def planned(parameters=PARAMETERS, link=None, **config):
    return [list(bucket.names) for bucket in make_plan(StrategyConfig(**config), parameters, link).buckets]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"name": "size", "bucket_size": 100}, [NAMES[:1], NAMES[1:2], NAMES[2:4], NAMES[4:]]),
        ({"name": "auto", "bucket_size": 550}, [NAMES[:3], NAMES[3:]]),
        ({"name": "auto", "bucket_size": 100}, [NAMES[:1], NAMES[1:2], NAMES[2:]]),
        ({"name": "per_parameter"}, [[name] for name in NAMES]),
        ({"name": "single"}, [NAMES]),
        ({"name": "layer"}, [NAMES[:2], NAMES[2:3], NAMES[3:]]),
        ({"name": "layer", "depth": 1}, [NAMES[:2], NAMES[2:]]),
        (
            {"name": "groups", "groups": (("*.bias",), ("head",))},
            [NAMES[1:2], [NAMES[0], NAMES[3]], [NAMES[2], NAMES[4]]],
        ),
        ({"name": f"{__name__}:Backwards"}, [NAMES[::-1]]),
    ],
)
def test_buckets(config, expected):
    assert planned(**config) == expected


class Backwards(Strategy):
    def buckets(self, parameters, link):
        return [[parameter.name for parameter in reversed(parameters)]]


class Given(Strategy):
    def buckets(self, parameters, link):
        return self.config.options["buckets"]


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ([NAMES[1:]], "leaves out the parameter 'head.bias'"),
        ([NAMES, NAMES[:1]], "repeats"),
        ([NAMES, ["x"]], "names 'x'"),
    ],
)
def test_a_plugins_mistakes_are_named(buckets, message):
    with pytest.raises(ConfigError, match=message):
        planned(name=f"{__name__}:Given", options={"buckets": buckets})


def test_a_plugin_by_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[gradhooks.strategies]\nbackwards = {__name__}:Backwards\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert planned(name="backwards") == [NAMES[::-1]]


def test_dtypes_and_devices_never_share_a_bucket():
    mixed = [
        ParameterInfo("a", 4),
        ParameterInfo("b", 4, "float16"),
        ParameterInfo("c", 4),
        ParameterInfo("d", 4, device="cuda:0"),
    ]
    assert planned(mixed, name="single") == [["a", "c"], ["b"], ["d"]]


@given(
    st.lists(st.tuples(st.floats(0, 10), st.integers(0, 1 << 17)), min_size=1, max_size=8),
    st.floats(0, 5),
    st.floats(1e-8, 1e-3),
)
def test_auto_finds_the_best_edges_that_a_full_search_finds(gradients, latency, ms_per_byte):
    gradients = [(gradients[0][0], gradients[0][1] // 2 + auto._MEASURABLE), *gradients[1:]]
    times = list(itertools.accumulate(gap for gap, _ in gradients))
    parameters = [ParameterInfo(str(n), nbytes, ready_ms=times[n]) for n, (_, nbytes) in enumerate(gradients)]
    links = [Link(latency, ms_per_byte * factor) for factor in auto._SPREAD]

    def finish(edges, link):
        spans = itertools.pairwise([0, *edges, len(parameters)])
        buckets = [(times[b - 1], sum(p.nbytes for p in parameters[a:b])) for a, b in spans]
        return max(1e-6, finish_time(buckets, link))

    cuts = range(1, len(parameters))
    choices = [edges for count in range(len(parameters)) for edges in itertools.combinations(cuts, count)]
    best = [min(finish(edges, link) for edges in choices) for link in links]

    def regret(edges):
        return max(finish(edges, link) / soonest for link, soonest in zip(links, best, strict=True))

    buckets = planned(parameters, Link(latency, ms_per_byte))
    assert list(itertools.chain(*buckets)) == [parameter.name for parameter in parameters]
    assert regret([int(bucket[0]) for bucket in buckets[1:]]) <= min(map(regret, choices)) * 1.006


def test_auto_merges_on_a_link_with_high_latency_and_divides_on_one_without():
    parameters = [ParameterInfo(str(n), 1 << 20, ready_ms=n) for n in range(20)]
    assert len(planned(parameters, Link(100, 1e-7))) == 1
    assert len(planned(parameters, Link(0.001, 7e-7))) > 10


def test_auto_stops_merging_once_the_start_up_is_negligible():
    parameters = [ParameterInfo(str(n), 1 << 20, ready_ms=0) for n in range(40)]
    assert max(map(len, planned(parameters, Link(0.4, 4e-6)))) == 6


def test_auto_does_not_divide_a_model_too_small_to_measure():
    parameters = [ParameterInfo(str(n), 1000, ready_ms=n) for n in range(3)]
    assert len(planned(parameters, Link(0.01, 1e-3))) == 1


def test_a_plan_is_a_table():
    lines = str(make_plan(StrategyConfig(name="layer"), PARAMETERS)).splitlines()
    assert lines[0].split() == ["bucket", "bytes", "parameters"]
    assert lines[1].split() == ["0", "510", "head.bias,", "head.weight"]


@pytest.mark.parametrize("count", [1, 9])
def test_a_plans_table_shows_control_characters_as_escapes(count):
    parameters = [ParameterInfo(f"\u5c42\x1b[2J\n\x9b\ud83d{n}", 4) for n in range(count)]
    plan = make_plan(StrategyConfig(name="single"), parameters)
    _, row = str(plan).splitlines()
    assert row.isprintable() and "\u5c42" + rf"\x1b[2J\n\x9b\ud83d{count - 1}" in row
    assert plan.buckets[0].names == tuple(parameter.name for parameter in parameters)


def test_a_format_1_plan_is_pinned(tmp_path):
    buckets = [
        {"bytes": 500, "parameters": NAMES[1:2], "split": "tied"},
        {"bytes": 140, "parameters": [NAMES[0], *NAMES[2:]], "split": None},
    ]
    stored = {"format": 1, "strategy": "auto", "buckets": buckets}
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    plan = make_plan(StrategyConfig(name="single", plan=str(tmp_path / "plan.json")), PARAMETERS)
    assert plan.to_dict() == stored
    plan.save(tmp_path / "again.json")
    assert Plan.load(tmp_path / "again.json") == plan
    with pytest.raises(ConfigError, match="another model.*'body.0.weight'"):
        planned(PARAMETERS[:-1], plan=str(tmp_path / "plan.json"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "cannot read"), ("[1]", "not a plan"), ('{"format": 2}', "format 2"), (None, "No such")],
)
def test_a_bad_plan_file(tmp_path, text, message):
    if text is not None:
        (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Plan.load(tmp_path / "plan.json")
