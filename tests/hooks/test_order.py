"""The order that docs/hooks.md gives for one step."""

import re
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

import gradhooks

PAGE = Path(__file__).parents[2] / "docs" / "hooks.md"


def one_step(rank, world, device):
    log = []

    class Spans(gradhooks.Tracer):
        @classmethod
        @contextmanager
        def trace(cls, event_name, arg):
            label = event_name if arg is None else f"{event_name} {arg}"
            log.append(f"open {label}")
            yield
            log.append(f"close {label}")

    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).to(device)
    names = {net[0].weight: "A", net[1].weight: "B"}

    def note(event, parameter):
        log.append(f"{event} {names[parameter]}")

    ops = gradhooks.ParamOpHook()
    for callback in ("pre_forward", "post_forward", "pre_backward", "post_backward"):
        setattr(ops, callback, lambda params, callback=callback: note(callback, params[0]))
    model = gradhooks.DataParallel(net, config={"strategy": {"name": "per_parameter"}})
    model.register_bucket_hook(lambda bucket: log.append(f"bucket hook {bucket.index}"))
    for parameter in names:
        gradhooks.register_reduce_hook(parameter, lambda p: note("reduce hook", p))
        gradhooks.register_grad_hook(parameter, lambda grad, p=parameter: note("gradient hook", p))

    steps = []
    with gradhooks.add_tracer(Spans):
        for _ in range(3):
            model.zero_grad()
            with gradhooks.use_hooks(ops):
                loss = model(torch.ones(2, device=device)).sum()
            loss.backward()
            steps.append(log.copy())
            log.clear()
    return steps


def test_hooks_fire_in_the_documented_order(run_on):
    block = re.search(r"## Order in a step.*?```text\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    documented = [line.partition("#")[0].strip() for line in block.splitlines()]
    for first, *later in run_on(2, one_step):
        assert later == [documented] * 2
        launches = [event for event in documented if "launch" in event]
        others = [event for event in documented if event not in launches]
        wait = others.index("close gradhooks.wait")
        assert first == others[:wait] + launches + others[wait:]


def test_the_pages_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), {})
    output = capsys.readouterr().out
    assert "backward linear\nopen step 0\nopen load None\nclose load\nclose step\ncos\n" in output
    assert (tmp_path / "passes.svg").exists()
