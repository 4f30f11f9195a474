"""`gradhooks report`: why a job is slow, and what to change."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gradhooks.errors import GradhooksError

if TYPE_CHECKING:
    from gradhooks.report.replay import Scenario

_IF = "What if"


def report(
    folder: Annotated[Path, Argument(help="A run folder: finished, crashed or running.", readable=False)],
    other: Annotated[Path | None, Argument(help="A second run, to compare with.", readable=False)] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    out: Annotated[Path | None, Option(help="Write report.html and trace.json here instead.")] = None,
    attempt: Annotated[int | None, Option(help="Judge this attempt of a restarted job, from 0.")] = None,
    wrapper: Annotated[int | None, Option(help="Judge this one of several wrappers, from 0.")] = None,
    strategy: Annotated[str | None, Option(help="Another strategy.", rich_help_panel=_IF)] = None,
    codec: Annotated[str | None, Option(help="Another codec.", rich_help_panel=_IF)] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="A strategy, codec, overlap or sharding key.",
            rich_help_panel=_IF,
        ),
    ] = None,
    link: Annotated[
        str | None, Option(help="A link of this rate, such as 500mbit.", rich_help_panel=_IF)
    ] = None,
    ranks: Annotated[
        int | None, Option(min=1, max=1_000_000, help="This many ranks.", rich_help_panel=_IF)
    ] = None,
) -> None:
    """Say where a job's time goes, whose fault that is, and what to change."""
    from gradhooks.report import output, terminal
    from gradhooks.report.compare import Comparison
    from gradhooks.report.summary import summarize

    named = [f"{kind}.name={name}" for kind, name in (("strategy", strategy), ("codec", codec)) if name]
    scenario = _scenario(named + (settings or []), link, ranks)
    if other is None:
        output.publish(
            summarize(folder, scenario, attempt=attempt, wrapper=wrapper), as_json=as_json, out=out
        )
        return
    if scenario or out:
        raise GradhooksError("A comparison takes no what-if and writes no files. Name one run for those.")
    comparison = Comparison(*(summarize(path, attempt=attempt, wrapper=wrapper) for path in (folder, other)))
    if as_json:
        print(json.dumps(comparison.to_json(), indent=2))
    else:
        comparison.show(terminal.make_console())


def _scenario(settings: list[str], link: str | None, ranks: int | None) -> "Scenario | None":
    from gradhooks.config.layers import Layers
    from gradhooks.report.network import parse_rate
    from gradhooks.report.replay import Scenario

    if not settings and link is None and ranks is None:
        return None
    layers = Layers()
    for setting in settings:
        layers.add_setting(setting)
    return Scenario(layers.given, None if link is None else parse_rate(link), ranks)
