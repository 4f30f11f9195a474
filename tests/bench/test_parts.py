"""The benchmark's workloads, order and arithmetic."""

from collections import Counter

import pytest
import torch
from typer.testing import CliRunner

from gradhooks.bench import link, results, spec, timing, workloads
from gradhooks.bench.trainer import Trainer
from gradhooks.cli import app
from gradhooks.errors import ConfigError


def test_workloads_have_their_stated_sizes():
    with torch.device("meta"):
        nets = {name: workloads.build(name) for name in spec.DEFAULT_WORKLOADS}
    sizes = {name: [parameter.numel() for parameter in net.parameters()] for name, net in nets.items()}
    assert sum(sizes["resnet18"]) == 11_689_512
    assert len(sizes["tensors"]) == 1000
    assert round(sum(sizes["transformer"]) * 4 / 2**20) == 51
    assert round(max(sizes["transformer"]) / sum(sizes["transformer"]), 2) == 0.47
    assert nets["transformer"].head.weight is nets["transformer"].tokens.weight


@pytest.mark.parametrize("name", ["transformer", "resnet18"])
def test_every_parameter_gets_a_gradient(name):
    net = workloads.build(name)
    net(*(tensor[:2] for tensor in net.batch(torch.Generator()))).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in net.parameters())


def test_every_contender_runs_every_step_and_takes_every_position():
    order = list(timing.schedule(3, 8))
    assert all([step for who, step in order if who == contender] == list(range(8)) for contender in range(3))
    assert [who for who, step in order if step % 3 == 0] == [0, 1, 2, 1, 2, 0, 2, 0, 1]


def test_a_codec_brings_in_ddps_fp16_hook():
    def kinds(config):
        return Counter((contender.kind, contender.lossy) for contender in spec.choose_contenders([], config))

    assert kinds({}) == {("floor", False): 1, ("ddp", False): 4, ("gradhooks", False): 1}
    assert kinds({"codec": {"name": "int8"}})["ddp", True] == 2


def entry(workload, figures):
    rows = [
        {"step_ms": [ms - 1, ms, ms + 50], "weight_gap": gap, "gradient_gap": gap}
        for ms, gap in figures.values()
    ]
    measured = {"batch": 2, "parameters": 1, "bytes": 4, "contenders": rows}
    return results.summarize(workload, spec.choose_contenders(list(figures), {}), measured)


def test_ratios_and_the_weight_check():
    figures = {
        "floor": (80, 1),
        "ddp": (150, 0),
        "ddp-4": (120, 0),
        "fp16-4": (90, 0.5),
        "gradhooks": (100, 0),
    }
    ours = entry("tensors", figures)["contenders"][-1]
    assert ours["speedup"] == {"ddp": 1.5, "best_ddp": 1.2, "best_fp16": 0.9, "floor": 0.8}
    assert (ours["over_floor_ms"], ours["weights_match"]) == (20, True)
    assert results.wrong_weights([entry("tensors", figures | {"gradhooks": (100, 0.1)})]) == [
        "gradhooks on tensors"
    ]


def test_hook_costs():
    few = entry("hooks-1k", {"floor": (20, None), "gradhooks": (25, None)})
    many = entry("hooks-10k", {"floor": (200, None), "gradhooks": (255, None)})
    assert results.hook_costs([few, many]) == [
        {"name": "gradhooks", "ms_at_1k": 5, "ms_at_10k": 55, "growth": 11}
    ]


def graphs_of_compiled_contenders(rank, world):
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compile = torch.compile
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(workloads._WORKLOADS, "wide", lambda: workloads.SmallTensors(8, width=512, rows=1))
        patch.setattr(torch, "compile", lambda model: compile(model, backend=backend))
        for contender in spec.choose_contenders(["floor", "ddp-1"], {}):
            job = spec.Job("time", "wide", [contender], 1, "cpu", compile=True)
            Trainer(contender, job, torch.device("cpu")).step(0)
            counts.append(len(graphs))
            graphs.clear()
    return counts


def test_compiled_ddp_gets_its_own_split_graph_and_not_the_floors(run):
    floor, ddp = run(2, graphs_of_compiled_contenders)[0]
    assert floor == 1 and ddp > 1


def test_rates():
    assert [link.parse_rate(text) for text in ("2gbit", "500 Mbit/s", "2.5Gbps")] == [2e9, 5e8, 2.5e9]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-w resnet", 'Did you mean "resnet18"'),
        ("-c flor", 'Did you mean "floor"'),
        ("-c ddp-0", "bucket size in MiB"),
        ("--link 2gb", "like 2gbit"),
        ("--link 2gbit --ranks 1", "from 2 to"),
        ("--device gpu", "auto, cpu, cuda"),
        ("--variant overlap=perhaps", "not true or false"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(arguments, message):
    with pytest.raises(ConfigError, match=message):
        CliRunner().invoke(app, ["bench", *arguments.split()], catch_exceptions=False)
