"""Two runs side by side."""

from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from gradhooks.config import Config, to_dict
from gradhooks.config.layers import dotted
from gradhooks.errors import GradhooksError
from gradhooks.report import terminal
from gradhooks.report.analysis import Analysis
from gradhooks.report.savings import find_savings
from gradhooks.report.summary import Report
from gradhooks.report.text import ms, printable, size

_PARTS = {
    "compute": "compute",
    "optimizer": "the optimizer",
    "input": "input",
    "wire": "exposed time on the wire",
    "contention": "the reduction's CPU time",
    "collectives": "the script's own collectives",
    "gather": "the gather of new weights",
    "late_rank": "waiting for a late rank",
    "pauses": "pauses",
    "evaluation": "evaluation",
}


class Comparison:
    def __init__(self, first: Report, second: Report) -> None:
        self.reports = first, second
        self.a, self.b = _analysis(first), _analysis(second)

    @property
    def headline(self) -> str:
        a, b = self.a, self.b
        a_ms, b_ms = a.account.step_ms, b.account.step_ms
        steps = f"{ms(b_ms)} for a mean step against {ms(a_ms)}"
        if abs(b_ms - a_ms) <= max(2 * np.hypot(_error(a), _error(b)), 0.02 * a_ms):
            return f"B is as fast as A, within noise: {steps}."
        faster = b_ms < a_ms
        gains = {part: (_parts(a)[part] - _parts(b)[part]) * (1 if faster else -1) for part in _PARTS}
        part = max(gains, key=gains.__getitem__)
        speed = f"{a_ms / b_ms:.2f} times as fast as" if faster else "slower than"
        return f"B is {speed} A: {steps}. The largest change is {ms(gains[part])} in {_PARTS[part]}."

    @property
    def differences(self) -> dict[str, list[Any]]:
        """What was set up differently, by key: A's value, then B's."""
        a, b = _setup(self.a), _setup(self.b)
        keys = [key for key in a | b if not key.startswith("telemetry.")]
        return {key: [a.get(key), b.get(key)] for key in keys if str(a.get(key)) != str(b.get(key))}

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.headline,
            "speedup": round(self.a.account.step_ms / self.b.account.step_ms, 4),
            "differences": self.differences,
            "a": self.reports[0].to_json(),
            "b": self.reports[1].to_json(),
        }

    def show(self, console: Console) -> None:
        console.print(Text(self.headline, style="bold"))
        for label, report in zip("AB", self.reports, strict=True):
            about = [f"{printable(report.run.folder)}: {report.setting}.", report.headline]
            terminal.labelled(
                console, [(label, line) for line in about + report.shown_faults + report.notes], "cyan"
            )
        console.print()
        console.print(terminal.table(["", "A", "B", "change"], self._rows()))

    def _rows(self) -> list[list[str]]:
        a, b = self.a, self.b
        times = [("median step", a.step_ms, b.step_ms), ("mean step", a.account.step_ms, b.account.step_ms)]
        times += [(label, _parts(a)[part], _parts(b)[part]) for part, label in _PARTS.items()]
        rows = [[label, ms(x), ms(y), f"{'+' if y > x else ''}{ms(y - x)}"] for label, x, y in times]
        rows.append(["late rank", *(str(x.straggler.rank) if x.straggler else "none" for x in (a, b))])
        rows.append(["buckets", *(str(len(x.buckets)) for x in (a, b))])
        rows.append(["bytes a step", *(size(_bytes_sent(x)) for x in (a, b))])
        return rows + [
            [printable(cell, 60) for cell in (key, *pair)] for key, pair in self.differences.items()
        ]


def _bytes_sent(analysis: Analysis) -> float:
    """Before any codec."""
    savings = find_savings(analysis)
    return (
        savings.sent_bytes
        if savings
        else sum(bucket.bytes for bucket in analysis.buckets) + analysis.extra_bytes
    )


def _analysis(report: Report) -> Analysis:
    if report.analysis is None:
        raise GradhooksError(f"{report.run.folder} has no steps, so there is nothing to compare.")
    return report.analysis


def _parts(analysis: Analysis) -> dict[str, float]:
    return analysis.account.mean_ms | analysis.account.communication_ms


def _setup(analysis: Analysis) -> dict[str, Any]:
    model = analysis.model
    facts = {"model": model["name"], "ranks": analysis.attempt.world, "device": model["device"]}
    facts["reduced by"] = analysis.wrapper.watched or "gradhooks"
    # A run from an earlier release lacks the keys that have been added since.
    return facts | {"carried by": model["transport"]} | dotted(to_dict(Config())) | dotted(model["config"])


def _error(analysis: Analysis) -> float:
    """The standard error of the mean step."""
    lengths = analysis.sample.table.lengths + analysis.evaluation.ms
    return float(lengths.std() / np.sqrt(len(lengths)))
