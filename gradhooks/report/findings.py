"""The mistakes that the ranks found, and the norms and memory that they sampled."""

from collections import defaultdict
from dataclasses import dataclass, replace

from gradhooks.errors import name_ranks
from gradhooks.report.run import Run, Wrapper
from gradhooks.report.text import printable
from gradhooks.report.wording import Line

SHOWN_FINDINGS = 8
SHOWN_LAYERS = 8


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    ranks: list[int]  # empty if it is the whole job's
    message: str


def collect(run: Run) -> list[Finding]:
    """In order of steps. Each spike is its own finding. Any other kind is given once, with all its ranks."""
    found: dict[object, Finding] = {}
    for wrapper in (each for attempt in run.attempts for each in attempt.wrappers.values()):
        for record in sorted(wrapper.findings, key=lambda record: record["step"]):
            kind, step = record["finding"], wrapper.table.first_step + record["step"]
            key = (kind, step) if kind == "spike" else kind
            first = found.setdefault(key, Finding(kind, step, record["ranks"], record["message"]))
            if kind == "memory_growth":
                found[key] = replace(first, ranks=sorted({*first.ranks, *record["ranks"]}))
    return sorted(found.values(), key=lambda finding: finding.step)


def lines(findings: list[Finding]) -> list[Line]:
    found = []
    for each in findings[:SHOWN_FINDINGS]:
        sentence = printable(each.message[:1].upper() + each.message[1:], 800)
        if each.kind == "memory_growth" and len(each.ranks) > 1:
            sentence += f" Memory grows on {name_ranks(each.ranks)}."
        found.append(Line("Finding", sentence))
    if rest := len(findings) - len(found):
        found.append(Line("Finding", f"`--json` lists {rest} more."))
    return found


def largest_layers(wrapper: Wrapper) -> list[tuple[str, float]]:
    """The parameters that hold most of the mean gradient's squared norm, each with its mean share."""
    totals: dict[str, float] = defaultdict(float)
    for shares in wrapper.layers:
        for name, share in shares.items():
            totals[name] += share / len(wrapper.layers)
    return sorted(totals.items(), key=lambda item: -item[1])[:SHOWN_LAYERS]


def latest(wrapper: Wrapper, figure: str) -> float | None:
    """The largest of the ranks' latest samples."""
    return max((series[-1] for (name, _), series in wrapper.figures.items() if name == figure), default=None)
