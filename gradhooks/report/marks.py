"""The steps that the page points out: where a NaN began, where ranks changed, and the one it opens on."""

from typing import NamedTuple

from gradhooks.report.judgement import Judgement
from gradhooks.report.summary import Report
from gradhooks.report.text import count


class Mark(NamedTuple):
    attempt: int
    step: int
    kind: str  # nonfinite, membership or fault
    text: str
    side: int = 0  # -1 or 1 for what happened before or after the step, and not in it


def find_marks(report: Report) -> list[Mark]:
    marks: list[Mark] = []
    last_steps: dict[int, int] = {}  # by attempt
    if born := report.failures.nonfinite:
        marks.append(Mark(born.attempt, born.step, "nonfinite", f"NaN on rank {born.rank}"))
    for number, attempt in enumerate(report.run.attempts):
        if attempt.changes and last_steps:
            earlier = max(last_steps)
            left, joined = (sum(len(each[key]) for each in attempt.changes) for key in ("left", "joined"))
            moves = [
                f"{count(ranks, 'rank')} {did}"
                for ranks, did in ((left, "left"), (joined, "joined"))
                if ranks
            ]
            text = ", ".join(moves) or "ranks reconnected"
            marks.append(Mark(earlier, last_steps[earlier], "membership", text, 1))
            if attempt.tables:
                marks.append(Mark(number, int(attempt.tables[0].numbers[0]), "membership", text, -1))
        if attempt.last_step is not None:
            last_steps[number] = attempt.last_step
    if (fault := report.failures.fault) and (until := [n for n in last_steps if n <= fault.attempt]):
        marks.append(
            Mark(until[-1], last_steps[until[-1]], "fault", "error" if fault.is_error else "stuck", 1)
        )
    return marks


def named_step(report: Report, judgement: Judgement, marks: list[Mark]) -> tuple[int, int] | None:
    """The attempt and the step that the verdict names. Of several, the one that shows its leading cause."""
    marks = [mark for mark in marks if mark.attempt in judgement.analyses]
    if leading := next((mark for mark in marks if mark.kind == report.cause), None):
        return leading.attempt, leading.step
    analysis = judgement.analysis
    late, slow = analysis.straggler, analysis.outlier
    if named := late if report.cause == "late_rank" else slow or late:
        return judgement.attempt, named.step
    return (marks[0].attempt, marks[0].step) if marks else None
