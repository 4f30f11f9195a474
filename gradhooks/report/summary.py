"""Everything that a report says about one run, and the same as JSON."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from gradhooks.errors import GradhooksError
from gradhooks.report import membership, notes, verdict
from gradhooks.report.advice import advise
from gradhooks.report.analysis import Analysis, analyse
from gradhooks.report.judgement import Judgement
from gradhooks.report.lateness import lateness
from gradhooks.report.reading import read
from gradhooks.report.replay import ERROR, NoPrediction, Prediction, Replay, Scenario
from gradhooks.report.run import COLLECTIVES, GATHERS, Attempt, Run
from gradhooks.report.savings import find_savings
from gradhooks.report.text import count, ms, percent, printable, rate

ENOUGH_STEPS = 30


@dataclass
class Report:
    run: Run
    judgement: Judgement | None = None  # None if no step was recorded
    others: list[Analysis] = field(default_factory=list)  # the attempt's other wrappers
    link_rate: float | None = None
    asked: list[Prediction] = field(default_factory=list)

    @property
    def analysis(self) -> Analysis | None:
        return self.judgement.analysis if self.judgement else None

    @property
    def causes(self) -> list[str]:
        return self.judgement.causes if self.judgement else []

    @property
    def cause(self) -> str | None:
        return self.judgement.cause if self.judgement else None

    @property
    def ranks(self) -> int:
        attempts = [self.analysis.attempt] if self.analysis else self.run.attempts
        return max((attempt.world for attempt in attempts), default=0)

    @property
    def steps(self) -> int:
        return sum(attempt.steps for attempt in self.run.attempts)

    @property
    def headline(self) -> str:
        if self.judgement:
            return verdict.headline(self.judgement)
        return "No step was recorded: no backward through gradhooks.DataParallel has finished."

    @property
    def lines(self) -> list[verdict.Line]:
        changes = [verdict.Line("Membership", text) for text in membership.describe(self.run)]
        if not self.judgement:
            return changes
        return changes + verdict.lines(self.judgement) + [_other_wrapper(other) for other in self.others]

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
        return self.asked or (self.judgement.advice.tried if self.judgement else [])

    @property
    def faults(self) -> list[str]:
        return notes.faults(self.run)

    @property
    def notes(self) -> list[str]:
        return notes.missing(self.run, self.analysis)

    def to_json(self) -> dict[str, Any]:
        """docs/report.md lists the keys."""
        wrappers = [self.analysis, *self.others] if self.analysis else []
        advice = self.judgement.advice if self.judgement else None
        sharding = advice.sharding if advice else None
        best = advice and (advice.exact or (sharding if advice.should_shard else None) or advice.lossy)
        data = {
            "folder": str(self.run.folder),
            "ranks": self.ranks,
            "steps": self.steps,
            **dict.fromkeys(("step_ms", "mean_step_ms", "p99_step_ms", "exposed_ms", "exposed_share")),
            **dict.fromkeys(("straggler", "healthy", "cause", "nonfinite")),
            **(_figures(self.judgement.analysis) | _details(self.judgement) if self.judgement else {}),
            "verdict": [self.headline, *(f"{label}: {text}" for label, text in self.lines)],
            "change": dict(best.scenario.settings) if best else None,
            "link_bits_per_s": self.link_rate,
            "predictions": [asdict(p.scenario) | _prediction(p) for p in self.predictions],
            "sharding": _prediction(sharding) | {"advised": advice.should_shard}
            if advice and sharding
            else None,
            "prediction_error": ERROR,
            "wrappers": [_figures(analysis) for analysis in wrappers],
            "attempts": [{"ranks": attempt.world, "steps": attempt.steps} for attempt in self.run.attempts],
            "restarts": self.run.restarts,
            "membership": self.run.changes,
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
    analyses = analyse(run, chosen)
    if wrapper is not None and all(a.wrapper.number != wrapper for a in analyses):
        numbers = sorted(a.wrapper.number for a in analyses)
        raise GradhooksError(f"--wrapper {wrapper}: the wrappers with steps in {folder} are {numbers}.")
    if not analyses:
        if scenario:
            raise NoPrediction(f"nothing can be predicted, since {folder} has no steps.")
        return Report(run)
    main = max(analyses, key=lambda a: a.wrapper.number == wrapper)
    replay = Replay(main) if main.wire or scenario else None
    others = sorted((a for a in analyses if a is not main), key=lambda a: a.wrapper.number)
    report = Report(run, Judgement(main, advise(main, replay), whole=attempt is None), others)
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
    also_late = sorted(each.rank for each in analysis.stragglers[1:])
    return {
        "wrapper": analysis.wrapper.number,
        "model": analysis.model["name"],
        **{name: getattr(analysis, name) for name in names},
        **{f"{phase}_ms": time for phase, time in analysis.phases_ms.items()},
        "mean_step_ms": analysis.account.step_ms,
        "p99_step_ms": analysis.sample.percentile(0.99),
        "straggler": analysis.straggler.rank if analysis.straggler else None,
        "lateness": asdict(analysis.straggler) | {"also_late": also_late} if analysis.straggler else None,
        "culprit": asdict(analysis.culprit) if analysis.culprit else None,
    }


def _details(judgement: Judgement) -> dict[str, Any]:
    analysis, table = judgement.analysis, judgement.analysis.sample.table
    late = np.median(lateness(analysis.settled), axis=0)
    timed = (
        table["input_ms"],
        table["optimizer_ms"],
        *(table.waits[part].sum(axis=0) for part in (COLLECTIVES, GATHERS)),
    )
    means = [float(analysis.sample.mean(times).mean()) for times in timed]
    blame = analysis.account.blame.get("late_rank" if judgement.cause == "uneven" else judgement.cause)
    return {
        "healthy": not judgement.causes,
        "cause": judgement.cause,
        "causes": judgement.causes,
        "blame": asdict(blame) if blame else None,
        "nonfinite": asdict(judgement.nonfinite) if judgement.nonfinite else None,
        "overflows": judgement.overflows,
        "most_to_gain": judgement.most_to_gain,
        "wall_seconds": sum(judgement.seconds.values()),
        "seconds": dict(judgement.seconds),
        **dict(zip(("input_ms", "optimizer_ms", "collective_ms", "gather_ms"), means, strict=True)),
        "late_ranks": [asdict(each) for each in analysis.stragglers],
        "slowest_steps": [asdict(each) for each in analysis.slowest],
        "steady_steps": len(analysis.steady),
        "device": analysis.model["device"],
        "transport": analysis.model["transport"],
        "late_ms_by_rank": dict(zip(map(str, analysis.settled.ranks), late.tolist(), strict=True)),
        "savings": asdict(savings) if (savings := find_savings(analysis)) else None,
        "buckets": [asdict(bucket) for bucket in analysis.buckets],
    }


def _prediction(prediction: Prediction) -> dict[str, Any]:
    return {
        name: getattr(prediction, name)
        for name in ("step_ms", "exposed_ms", "buckets", "lossy", "saved_memory_bytes")
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
