"""Runs the user's script on one rank, switching its wrapper's config on a schedule, and saves step times.

Ranks need not talk about the schedule: each counts synchronised backwards, of which all have the same number.
"""

import json
import os
import runpy
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.config import to_dict
from gradhooks.parallel import DataParallel
from gradhooks.tune import choices


class _Finished(BaseException):
    """Ends the script once all is measured. Not an `Exception`, so that training loops let it through."""


class Tuner:
    """Tunes one wrapper. A step runs from one forward to the first forward after the next reduction."""

    def __init__(self, model: DataParallel, tried: Sequence[str], steps: int) -> None:
        self.model, self.base = model, model.gradhooks_config
        self.configs = choices.distinct(self.base, tried)
        self.schedule = choices.schedule(self.configs, steps)
        self.times: dict[str, list[float]] = {choice: [] for choice in self.configs}
        self.done, self.reduced = 0, False
        self.started = time.perf_counter()
        model.register_bucket_hook(self._on_bucket)
        self._announce(self.schedule[0].choice)

    def _on_bucket(self, bucket: object) -> None:
        self.reduced = True

    def before_forward(self) -> None:
        if not self.reduced:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        last = self.schedule[self.done]
        if last.timed:
            self.times[last.choice].append((time.perf_counter() - self.started) * 1000)
        self.done, self.reduced = self.done + 1, False
        if self.done == len(self.schedule):
            raise _Finished
        if (choice := self.schedule[self.done].choice) != last.choice:
            self._announce(choice)
            self.model.reconfigure(self.configs[choice])
        self.started = time.perf_counter()

    def _announce(self, choice: str) -> None:
        if dist.get_rank() == 0:
            print(f"gradhooks tune: step {self.done + 1} of {len(self.schedule)}: {choice}", file=sys.stderr)


class _Watcher:
    """Sees every wrapper that the script builds, and tunes the largest of those that exist when it trains."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.built: list[tuple[DataParallel, bool]] = []
        self.tuner: Tuner | None = None
        self.passes_config = False

    def install(self) -> None:
        """The script is not ours to edit, so this changes the class, in this process only."""
        construct, forward = DataParallel.__init__, DataParallel.forward
        before_forward = torch.compiler.disable(self._before_forward)

        def watched_construct(model: DataParallel, *args: Any, **kwargs: Any) -> None:
            construct(model, *args, **kwargs)
            if self.tuner is None:
                self.built.append((model, kwargs.get("config") is not None))

        def watched_forward(model: DataParallel, /, *args: Any, **kwargs: Any) -> Any:
            before_forward(model)
            return forward(model, *args, **kwargs)

        DataParallel.__init__ = watched_construct  # type: ignore[method-assign,assignment]
        DataParallel.forward = torch.compiler.disable(watched_forward, recursive=False)  # type: ignore[method-assign]

    def _before_forward(self, model: DataParallel) -> None:
        if not torch.is_grad_enabled():  # an evaluation, perhaps on this rank alone
            return
        if self.tuner is None and self.built:
            largest, self.passes_config = max(self.built, key=lambda entry: _trainable_bytes(entry[0]))
            self.tuner = Tuner(largest, self.request["choices"], self.request["steps"])
            self.built.clear()
        if self.tuner is not None and model is self.tuner.model:
            self.tuner.before_forward()

    def save(self) -> None:
        if (tuner := self.tuner) is None:
            return
        result = {
            "step_ms": tuner.times,
            "steps_run": tuner.done,
            "steps_needed": len(tuner.schedule),
            "config": to_dict(tuner.base),
            "script_passes_config": self.passes_config,
        }
        Path(self.request["folder"], f"times-{os.environ['RANK']}.json").write_text(json.dumps(result))


def _trainable_bytes(model: DataParallel) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)


def main(request: dict[str, Any], command: list[str]) -> None:
    watcher = _Watcher(request)
    watcher.install()
    sys.argv = command
    try:
        if request["module"]:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
            runpy.run_path(command[0], run_name="__main__")
    except _Finished:
        if dist.is_initialized():
            dist.destroy_process_group()
    finally:
        watcher.save()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
