"""Launches the script under the tuner, and turns its ranks' times into a table and a config file."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from gradhooks import launch
from gradhooks.config import combine, writing
from gradhooks.errors import ConfigError, GradhooksError
from gradhooks.tune import choices


def tune(job: launch.Job, tried: Sequence[str], steps: int, out: Path, overwrite: bool) -> None:
    """Everything that can be wrong with the request is refused before the script starts."""
    _check_destination(out, overwrite)
    given = combine(job.config, job.settings)
    for choice in tried:
        combine(job.config, [*job.settings, *choice.split()])
    ranks = _measure(job, tried, steps)
    measured = choices.timings([rank["step_ms"] for rank in ranks])
    progress = (
        f"The script ended after {ranks[0]['steps_run']} of the {ranks[0]['steps_needed']} steps needed"
    )
    if len(measured) < min(2, len(ranks[0]["step_ms"])):
        raise GradhooksError(f"{progress}, too few to compare anything. Let it train for longer.")
    best = choices.winner(measured)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_table(list(ranks[0]["step_ms"]), measured, best))
    if ranks[0]["steps_run"] < ranks[0]["steps_needed"]:
        print(f"{progress}, so some choices were measured less, or not at all.")
    gain = measured[choices.BASELINE].median / measured[best].median
    kept = best == choices.BASELINE
    print(
        "No choice is clearly faster than the config as given."
        if kept
        else f"Best: {best}, {gain:.2f}x as fast."
    )
    _write(out, choices.settings_to_write(given, ranks[0]["config"], best), overwrite)
    if ranks[0]["script_passes_config"] and not kept:
        print("The script's own config= argument wins over that file, so remove these keys from it.")


def _check_destination(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in writing.SUFFIXES or out.is_dir():
        raise ConfigError(f"--out {out}: name a file that ends in {', '.join(writing.SUFFIXES)}.")
    if os.path.lexists(out) and not overwrite:
        raise ConfigError(f"{out} exists. Name another file with --out, or pass --force to overwrite it.")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ConfigError(f"--out {out}: {out.parent} is not a folder that can be written to.")


def _measure(job: launch.Job, tried: Sequence[str], steps: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="gradhooks-tune-") as folder:
        request = {"choices": list(tried), "steps": steps, "folder": folder, "module": job.module}
        # The launcher looks for plugins on this path, since it does not know which script is really run.
        path = [str(Path(job.script).resolve().parent), os.environ.get("PYTHONPATH", "")]
        result = launch.run(
            "gradhooks.tune.rank",
            [json.dumps(request), os.fspath(job.script), *job.args],
            module=True,
            launcher="torchrun",
            nproc_per_node=job.nproc_per_node,
            config=job.config,
            settings=job.settings,
            replace_ddp=job.replace_ddp,
            env={"PYTHONPATH": os.pathsep.join(filter(None, path))},
            out=Path(folder, "run"),
            report=False,
        )
        if result.exit_code:
            raise GradhooksError(
                f"{job.script} failed with exit code {result.exit_code}. No config was written."
            )
        files = sorted(Path(folder).glob("times-*.json"))
        if not files:
            raise GradhooksError(
                f"{job.script} trained no gradhooks.DataParallel. If it uses DDP, add --replace-ddp."
            )
        return [json.loads(file.read_text()) for file in files]


def _table(tried: Sequence[str], measured: Mapping[str, choices.Timing], best: str) -> Table:
    table = Table("choice", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("steps", "median ms", "quartiles", "speed"):
        table.add_column(heading, justify="right", no_wrap=True)
    for choice in tried:
        cells = ["0", "-", "-", "-"]
        if timing := measured.get(choice):
            speed = measured[choices.BASELINE].median / timing.median
            cells = [
                str(timing.steps),
                f"{timing.median:.1f}",
                f"{timing.low:.1f}-{timing.high:.1f}",
                f"{speed:.2f}x",
            ]
        table.add_row(choice, *cells, style="bold" if choice == best else None)
    return table


def _write(out: Path, settings: Mapping[str, Any], overwrite: bool) -> None:
    text = writing.dumps(settings, out.suffix)
    if out.suffix.lower() != ".json":
        text = f"# Written by gradhooks tune. Keys that are not here keep their defaults.\n{text}"
    try:
        with out.open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise GradhooksError(f"Cannot write {out}: {error.strerror}. It would have held:\n\n{text}") from None
    print(f"Wrote {out}. Use it with `gradhooks run --config {out}`.")
