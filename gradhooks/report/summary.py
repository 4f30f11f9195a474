"""Everything that a report says about one run, and the same as JSON."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from gradhooks.errors import GradhooksError
from gradhooks.report import notes, verdict
from gradhooks.report.advice import Advice, advise
from gradhooks.report.analysis import Analysis, analyse
from gradhooks.report.lateness import lateness
from gradhooks.report.reading import read
from gradhooks.report.replay import ERROR, NoPrediction, Prediction, Replay, Scenario
from gradhooks.report.run import Attempt, Run
from gradhooks.report.text import count, ms, percent, printable, rate

ENOUGH_STEPS = 30


@dataclass
class Report:
    run: Run
    analysis: Analysis | None = None  # None if no step was recorded
    advice: Advice | None = None
    others: list[Analysis] = field(default_factory=list)  # the attempt's other wrappers
    link_rate: float | None = None
    asked: list[Prediction] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        attempts = [self.analysis.attempt] if self.analysis else self.run.attempts
        return max((attempt.world for attempt in attempts), default=0)

    @property
    def steps(self) -> int:
        return sum(attempt.steps for attempt in self.run.attempts)

    @property
    def headline(self) -> str:
        if self.analysis and self.advice:
            return verdict.headline(self.analysis, self.advice)
        return "No step was recorded: no backward through gradhooks.DataParallel has finished."

    @property
    def lines(self) -> list[verdict.Line]:
        if not (self.analysis and self.advice):
            return []
        return verdict.lines(self.analysis, self.advice) + [_other_wrapper(other) for other in self.others]

    @property
    def setting(self) -> str:
        """What ran, in one line."""
        parts = [count(self.ranks, "rank"), count(self.steps, "step")]
        if a := self.analysis:
            name = printable(a.model["name"], 60)
            parts.insert(0, f"wrapper {a.wrapper.number} ({name})" if self.others else name)
            parts.append(printable(f"{a.model['transport']} on {a.model['device'].partition(':')[0]}", 60))
            if a.plan:
                parts.append(
                    f"{count(len(a.plan['buckets']), 'bucket')} by {printable(a.plan['strategy'], 60)}"
                )
            parts += [f"link measured at {rate(self.link_rate)}"] if self.link_rate else []
        return ", ".join(parts)

    @property
    def predictions(self) -> list[Prediction]:
        return self.asked or (self.advice.tried if self.advice else [])

    @property
    def faults(self) -> list[str]:
        return notes.faults(self.run)

    @property
    def notes(self) -> list[str]:
        return notes.missing(self.run, self.analysis)

    def to_json(self) -> dict[str, Any]:
        """docs/report.md lists the keys."""
        wrappers = [self.analysis, *self.others] if self.analysis else []
        exact, lossy = (self.advice.exact, self.advice.lossy) if self.advice else (None, None)
        data = {
            "folder": str(self.run.folder),
            "ranks": self.ranks,
            "steps": self.steps,
            **dict.fromkeys(("step_ms", "exposed_ms", "exposed_share", "straggler")),
            **(_figures(self.analysis) | _details(self.analysis) if self.analysis else {}),
            "healthy": self.advice.healthy if self.advice else None,
            "verdict": [self.headline, *(f"{label}: {text}" for label, text in self.lines)],
            "change": dict(best.scenario.settings) if (best := exact or lossy) else None,
            "link_bits_per_s": self.link_rate,
            "predictions": [asdict(p.scenario) | _prediction(p) for p in self.predictions],
            "prediction_error": ERROR,
            "wrappers": [_figures(analysis) for analysis in wrappers],
            "attempts": [{"ranks": attempt.world, "steps": attempt.steps} for attempt in self.run.attempts],
            "faults": self.faults,
            "notes": self.notes,
        }
        return _rounded(data)


def summarize(
    folder: str | os.PathLike[str],
    scenario: Scenario | None = None,
    *,
    attempt: int | None = None,
    wrapper: int | None = None,
) -> Report:
    """Read and judge a run: by default its last attempt of any length, and the wrapper that waits most."""
    run = read(folder)
    chosen = _choose_attempt(run, attempt)
    analyses = [analyse(run, chosen, w) for w in chosen.wrappers.values() if len(w.table)]
    if wrapper is not None and all(a.wrapper.number != wrapper for a in analyses):
        numbers = sorted(a.wrapper.number for a in analyses)
        raise GradhooksError(f"--wrapper {wrapper}: the wrappers with steps in {folder} are {numbers}.")
    if not analyses:
        if scenario:
            raise NoPrediction(f"nothing can be predicted, since {folder} has no steps.")
        return Report(run)
    main = max(analyses, key=lambda a: (a.wrapper.number == wrapper, *_blame(a)))
    replay = Replay(main) if main.wire or scenario else None
    others = sorted((a for a in analyses if a is not main), key=lambda a: a.wrapper.number)
    report = Report(run, main, advise(main, replay), others)
    if replay and replay.ranks > 1 and sum(bucket.bytes for bucket in main.buckets) >= 1 << 20:
        report.link_rate = replay.network.bits_per_second
    report.asked = [replay.predict(scenario)] if replay and scenario else []
    return report


def _choose_attempt(run: Run, number: int | None) -> Attempt:
    if number is None:
        return max(reversed(run.attempts), key=lambda a: min(a.steps, ENOUGH_STEPS), default=Attempt())
    if not 0 <= number < len(run.attempts):
        raise GradhooksError(
            f"--attempt {number}: {run.folder} has {count(len(run.attempts), 'attempt')}, from 0."
        )
    return run.attempts[number]


def _blame(analysis: Analysis) -> tuple[bool, float]:
    return analysis.straggler is not None, analysis.exposed_ms * (int(analysis.wrapper.table.steps[-1]) + 1)


def _other_wrapper(analysis: Analysis) -> verdict.Line:
    number = analysis.wrapper.number
    late = f", with rank {analysis.straggler.rank} late" if analysis.straggler else ""
    return verdict.Line(
        f"Wrapper {number}",
        f"{printable(analysis.model['name'], 60)} adds {ms(analysis.exposed_ms)} exposed, "
        f"{percent(analysis.exposed_share)} of its step{late}. For its verdict, pass --wrapper {number}.",
    )


def _figures(analysis: Analysis) -> dict[str, Any]:
    names = ("step_ms", "exposed_ms", "exposed_share", "wire_ms", "late_ms", "contention_ms", "floor_ms")
    return {
        "wrapper": analysis.wrapper.number,
        "model": analysis.model["name"],
        **{name: getattr(analysis, name) for name in names},
        **{f"{phase}_ms": time for phase, time in analysis.phases_ms.items()},
        "straggler": analysis.straggler.rank if analysis.straggler else None,
        "lateness": asdict(analysis.straggler) if analysis.straggler else None,
        "culprit": asdict(analysis.culprit) if analysis.culprit else None,
    }


def _details(analysis: Analysis) -> dict[str, Any]:
    late = np.median(lateness(analysis.settled), axis=0)
    return {
        "steady_steps": len(analysis.steady),
        "device": analysis.model["device"],
        "transport": analysis.model["transport"],
        "late_ms_by_rank": dict(zip(map(str, analysis.settled.ranks), late.tolist(), strict=True)),
        "buckets": [asdict(bucket) for bucket in analysis.buckets],
    }


def _prediction(prediction: Prediction) -> dict[str, Any]:
    return {name: getattr(prediction, name) for name in ("step_ms", "exposed_ms", "buckets", "lossy")}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
