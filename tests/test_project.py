"""The manual's examples and links, and the list of packages."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import typer.main

import gradhooks
from gradhooks.cli import app
from gradhooks.config import StrategyConfig, load
from gradhooks.strategies import ParameterInfo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *languages):
    return re.findall(
        rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_configs_and_commands_are_valid(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    for block in blocks(page, "toml"):
        if "[project" not in block:
            load(tomllib.loads(block))
    commands = typer.main.get_command(app).commands
    for line in re.findall(
        r"^(?:\$ )?gradhooks (\w.*)", "".join(blocks(page, "sh", "console")), re.MULTILINE
    ):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


def _readme(rank, world):
    net = torch.nn.Linear(1, 1, bias=False)
    names = {"net": net, "x": torch.tensor([rank + 1.0]), "y": 1, "loss_fn": lambda out, y: (out * y).sum()}
    exec(blocks(ROOT / "README.md", "python")[0], names)
    return net.weight.grad.item()


def test_the_readmes_example_gives_the_mean(run):
    assert run(2, _readme) == [1.5, 1.5]


def test_the_manuals_strategy():
    names = {}
    exec(blocks(ROOT / "docs/strategies.md", "python")[0], names)
    parameters = [ParameterInfo(name, 4) for name in "abcd"]
    assert names["Halves"](StrategyConfig()).buckets(parameters, None) == [["a", "b"], ["c", "d"]]


def test_every_page_is_listed_and_every_error_explained():
    assert all(f"({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in PAGES[1:])
    explained = (ROOT / "docs/errors.md").read_text()
    assert all(name in explained for name in gradhooks.__all__ if name.endswith("Error"))


def test_a_wheel_would_hold_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("gradhooks/**/__init__.py")]
    assert sorted(listed) == sorted([*found, "gradhooks.launch"])


def test_a_complete_run_refuses_to_leave_the_launchers_tests_out():
    hide_ray = "import sys, pytest; sys.modules['ray'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", hide_ray, "--complete", "--collect-only", "tests/test_project.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode and "ray" in result.stderr and "tests/launch" in result.stderr
