"""Everything that a report says about one run, and the same as JSON."""

import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gradhooks.errors import GradhooksError
from gradhooks.report import findings, membership, notes, verdict
from gradhooks.report.advice import advise
from gradhooks.report.analysis import Analysis, analyse
from gradhooks.report.failures import Failures
from gradhooks.report.findings import Finding
from gradhooks.report.judgement import Judgement
from gradhooks.report.lateness import lateness
from gradhooks.report.reading import read
from gradhooks.report.replay import ERROR, NoPrediction, Prediction, Replay, Scenario
from gradhooks.report.run import Attempt, Run
from gradhooks.report.savings import find_savings
from gradhooks.report.text import count, ms, percent, printable, rate
from gradhooks.report.wording import WATCHED, Line
from gradhooks.telemetry.stats import SAMPLED

ENOUGH_STEPS = 30


@dataclass
class Report:
    run: Run
    failures: Failures
    judgement: Judgement | None = None  # None if no step was recorded
    others: list[Analysis] = field(default_factory=list)  # the attempt's other wrappers
    link_rate: float | None = None
    asked: list[Prediction] = field(default_factory=list)

    @property
    def analysis(self) -> Analysis | None:
        return self.judgement.analysis if self.judgement else None

    @cached_property
    def findings(self) -> list[Finding]:
        return findings.collect(self.run)

    @property
    def causes(self) -> list[str]:
        """The weightiest comes first. A healthy job has none."""
        return self.failures.causes + (self.judgement.causes if self.judgement else [])

    @property
    def cause(self) -> str | None:
        """None for a job that has neither made a step nor failed."""
        return next(iter(self.causes), "healthy" if self.judgement else None)

    @property
    def ranks(self) -> int:
        attempts = [self.analysis.attempt] if self.analysis else self.run.attempts
        return max((attempt.world for attempt in attempts), default=0)

    @property
    def steps(self) -> int:
        return sum(attempt.steps for attempt in self.run.attempts)

    @property
    def headline(self) -> str:
        if failure := self.failures.headline:
            return failure
        if self.cause == "healthy" and (found := self.findings):
            return f"This job loses little time, but it has {count(len(found), 'finding')} to look at."
        if self.judgement:
            return verdict.headline(self.judgement)
        return "No step was recorded: no backward through a data-parallel model has finished."

    @property
    def lines(self) -> list[Line]:
        found = self.failures.lines + findings.lines(self.findings)
        found += [Line("Membership", text) for text in membership.describe(self.run)]
        if self.judgement:
            found += verdict.lines(self.judgement, self.cause or "")
        return found + [_other_wrapper(other) for other in self.others]

    @property
    def shown_lines(self) -> list[Line]:
        """For the terminal and the page: if the job failed, the faults' own words come before `lines`."""
        faults = [Line("Fault", text) for text in self.failures.messages(repeat_verdict=False)]
        return faults + self.lines if self.cause == "fault" else self.lines

    @property
    def shown_faults(self) -> list[str]:
        """The errors and warnings that `shown_lines` does not have."""
        return [] if self.cause == "fault" else self.failures.messages(repeat_verdict=False)

    @property
    def setting(self) -> str:
        """What ran, in one line."""
        parts = [count(self.ranks, "rank"), count(self.steps, "step")]
        if a := self.analysis:
            name = printable(a.model["name"], 60)
            parts.insert(0, f"wrapper {a.wrapper.number} ({name})" if self.others else name)
            parts.append(printable(f"{a.model['transport']} on {a.model['device'].partition(':')[0]}", 60))
            parts += [WATCHED[a.wrapper.watched]] if a.wrapper.watched else []
            if a.plan:
                parts.append(
                    f"{count(len(a.plan['buckets']), 'bucket')} by {printable(a.plan['strategy'], 60)}"
                )
            parts += (
                [f"link {'estimated' if a.stock else 'measured'} at {rate(self.link_rate)}"]
                if self.link_rate
                else []
            )
        return ", ".join(parts)

    @property
    def predictions(self) -> list[Prediction]:
        return self.asked or (self.judgement.advice.tried if self.judgement else [])

    @property
    def faults(self) -> list[str]:
        return self.failures.messages()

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
            "straggler": None,
            "healthy": self.cause and self.cause == "healthy",
            "cause": self.cause,
            "causes": self.causes,
            **_failures(self.failures),
            **(
                _figures(self.judgement.analysis) | _details(self.judgement, self.cause)
                if self.judgement
                else {}
            ),
            "verdict": [self.headline, *(f"{label}: {text}" for label, text in self.lines)],
            "findings": [asdict(each) for each in self.findings],
            "change": dict(best.scenario.settings) if best else None,
            "link_bits_per_s": self.link_rate,
            "predictions": [asdict(p.scenario) | _prediction(p) for p in self.predictions],
            "sharding": _prediction(sharding) | {"advised": advice.should_shard}
            if advice and sharding
            else None,
            "switch": _prediction(advice.switch) if advice and advice.switch else None,
            "prediction_error": ERROR,
            "wrappers": [_figures(analysis) for analysis in wrappers],
            "attempts": [_attempt(attempt) for attempt in self.run.attempts],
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
    analyses, failures = analyse(run, chosen), Failures(run, attempt)
    if wrapper is not None and all(a.wrapper.number != wrapper for a in analyses):
        numbers = sorted(a.wrapper.number for a in analyses)
        raise GradhooksError(f"--wrapper {wrapper}: the wrappers with steps in {folder} are {numbers}.")
    if not analyses:
        if scenario:
            raise NoPrediction(f"nothing can be predicted, since {folder} has no steps.")
        return Report(run, failures)
    main = max(analyses, key=lambda a: a.wrapper.number == wrapper)
    replay = Replay(main) if main.wire or scenario else None
    others = sorted((a for a in analyses if a is not main), key=lambda a: a.wrapper.number)
    report = Report(run, failures, Judgement(main, advise(main, replay), whole=attempt is None), others)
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


def _other_wrapper(analysis: Analysis) -> Line:
    number = analysis.wrapper.number
    late = f", and rank {analysis.straggler.rank} is late" if analysis.straggler else ""
    return Line(
        f"Wrapper {number}",
        f"For {printable(analysis.model['name'], 60)}, exposed communication is "
        f"{percent(analysis.exposed_share)} of a step ({ms(analysis.exposed_ms)}){late}. "
        f"For its verdict, pass --wrapper {number}.",
    )


def _attempt(attempt: Attempt) -> dict[str, Any]:
    first_step = min((table.first_step for table in attempt.tables), default=None)
    return {"ranks": attempt.world, "steps": attempt.steps, "first_step": first_step}


def _failures(failures: Failures) -> dict[str, Any]:
    born, fault = failures.nonfinite, failures.fault
    return {
        "nonfinite": born and asdict(born),
        "fault": fault
        and {"message": fault.event.message, "ranks": fault.event.ranks, "stuck": not fault.is_error},
    }


def _figures(analysis: Analysis) -> dict[str, Any]:
    account, late_ms = analysis.account, analysis.account.mean_ms["late_rank"]
    also_late = sorted(analysis.late_ranks[1:])
    return {
        "wrapper": analysis.wrapper.number,
        "model": analysis.model["name"],
        "step_ms": analysis.step_ms,
        **{f"{phase}_ms": time for phase, time in analysis.phases_ms.items()},
        "mean_step_ms": account.step_ms,
        "exposed_ms": analysis.exposed_ms,
        "exposed_share": analysis.exposed_share,
        **{f"{part}_ms": account.communication_ms[part] for part in ("wire", "contention", "gather")},
        "collective_ms": account.communication_ms["collectives"],
        **{f"{part}_ms": account.mean_ms[part] for part in ("input", "optimizer", "evaluation")},
        "late_ms": late_ms,
        "floor_ms": account.step_ms - analysis.exposed_ms - late_ms,
        "p99_step_ms": analysis.sample.percentile(0.99),
        "straggler": analysis.straggler.rank if analysis.straggler else None,
        "lateness": asdict(analysis.straggler) | {"also_late": also_late} if analysis.straggler else None,
        "culprit": asdict(analysis.culprit) if analysis.culprit else None,
    }


def _details(judgement: Judgement, cause: str | None) -> dict[str, Any]:
    analysis = judgement.analysis
    late = np.median(lateness(analysis.settled, analysis.late_ranks), axis=0)
    blame = analysis.account.blame.get("late_rank" if cause == "uneven" else cause or "")
    return {
        "blame": asdict(blame) if blame else None,
        "overflows": judgement.overflows,
        "most_to_gain": judgement.most_to_gain,
        "wall_seconds": sum(judgement.seconds.values()),
        "seconds": dict(judgement.seconds),
        "evaluating_ranks": analysis.evaluation.ranks,
        "call_sites": [asdict(each) for each in analysis.call_sites],
        "late_ranks": [asdict(each) for each in analysis.stragglers],
        "slowest_steps": [asdict(each) for each in analysis.slowest],
        "steady_steps": len(analysis.steady),
        **{name: findings.latest(analysis.wrapper, name) for name in SAMPLED},
        "largest_layers": dict(findings.largest_layers(analysis.wrapper)),
        "watched": analysis.wrapper.watched,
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
        return {key: item if key in SAMPLED else _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
