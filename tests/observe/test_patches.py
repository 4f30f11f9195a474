"""Every process-wide patch goes when its last user does."""

import importlib
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradhooks._torch import patches
from gradhooks._torch.patches import Holder, Patch

ROOT = Path(__file__).parents[2]


def test_torch_is_as_it_was_once_the_watch_and_the_wrappers_are_gone(tmp_path):
    command = [sys.executable, "-m", "tests.observe.unpatched", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT, stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        for each in ranks:
            errors = each.communicate(timeout=200)[1]
            assert each.returncode == 0, errors
    finally:
        for each in ranks:
            each.kill()


def test_the_docs_list_every_patch():
    for path in (ROOT / "gradhooks").rglob("*.py"):
        if "\n@patch(" in path.read_text():
            importlib.import_module(
                ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            )
    docs = (ROOT / "docs" / "architecture.md").read_text()
    assert len(patches.every) > 15
    assert [each.name for each in patches.every if f"| {each.name} |" not in docs] == []


def adding(owner, word, monkeypatch):
    def decorator(function):
        return lambda: [*function(), word]

    monkeypatch.setattr(patches, "every", [])
    return Patch(word, lambda changes: changes.wrap(owner, "words", decorator), runs_hooks=False)


def test_patches_of_one_attribute_may_end_in_any_order(monkeypatch):
    owner = SimpleNamespace(words=list)
    inner, outer = adding(owner, "inner", monkeypatch), adding(owner, "outer", monkeypatch)
    first, again, second = Holder(inner), Holder(inner), Holder(outer)
    first.release()
    assert inner.is_installed and owner.words() == ["inner", "outer"]
    del again
    assert not inner.is_installed
    second.release()
    assert owner.words is list


def test_another_librarys_wrapper_is_kept_and_ours_is_not_doubled(monkeypatch):
    owner = SimpleNamespace(words=list)
    ours = adding(owner, "ours", monkeypatch)
    holder, below = Holder(ours), owner.words
    owner.words = lambda: [*below(), "theirs"]
    holder.release()
    holder.hold(ours)
    assert owner.words() == ["ours", "theirs"]


def test_a_holder_may_end_while_torch_runs_its_hooks(monkeypatch):
    def install(changes):
        changes.on_removal(removed.set)
        for hook in (lambda *_: holder.release()), (lambda *_: None):
            changes.on_removal(register_optimizer_step_pre_hook(hook).remove)

    monkeypatch.setattr(patches, "every", [])
    removed = threading.Event()
    holder = Holder(Patch("hooks", install, runs_hooks=True))
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert removed.wait(30)
