"""The verdict: a few plain sentences on what communication costs, whose fault that is, and what to change."""

from typing import NamedTuple

from gradhooks.errors import name_ranks
from gradhooks.report.advice import Advice
from gradhooks.report.analysis import Analysis, Culprit
from gradhooks.report.lateness import FEWEST_STEPS, Straggler
from gradhooks.report.replay import Prediction
from gradhooks.report.text import count, ms, percent, printable, size

PHASES = {"before_forward": "before forward", "forward": "in forward", "backward": "in backward"}
_WHERE_TO_LOOK = {
    "before_forward": "its data loading, and any logging or saving that it does alone",
    "forward": "the size of its batches, and what else runs on its device",
    "backward": "its hooks, and what else runs on its device",
}


class Line(NamedTuple):
    label: str
    text: str


def headline(analysis: Analysis, advice: Advice) -> str:
    cost = f"{percent(analysis.exposed_share)} of a step"
    figures = f"({ms(analysis.exposed_ms)} of {ms(analysis.step_ms)})"
    if analysis.attempt.world == 1:
        return f"This job has one rank, so nothing goes over a wire. A step takes {ms(analysis.step_ms)}."
    if advice.healthy:
        return f"This job is healthy: exposed communication is {cost} {figures}."
    exposed = f"Exposed communication is {cost} {figures}."
    if (straggler := analysis.straggler) is None:
        return exposed
    if straggler.late_ms < 0.15 * analysis.exposed_ms:
        return f"{exposed} Rank {straggler.rank} is late, but that is a small part of it."
    return f"Rank {straggler.rank} holds the job up. {exposed}"


def lines(analysis: Analysis, advice: Advice) -> list[Line]:
    if analysis.attempt.world == 1:
        return []
    found = [Line("Split", _split(analysis)), Line("Most to gain", _gain(analysis))]
    if analysis.culprit and not advice.healthy and analysis.wire_ms > 0.02 * analysis.step_ms:
        found.append(Line("Bucket", _bucket(analysis, analysis.culprit)))
    found.append(Line("Late rank", _late(analysis)))
    return found + [Line("Change", change) for change in _changes(analysis, advice)]


def _split(analysis: Analysis) -> str:
    parts = [
        f"{ms(analysis.wire_ms)} on the wire",
        f"{ms(analysis.late_ms)} waiting for the last rank to arrive",
    ]
    if analysis.contention_ms >= 0.02 * analysis.exposed_ms > 0:
        parts.append(f"{ms(analysis.contention_ms)} of CPU that the reduction takes from backward")
    return f"{', '.join(parts[:-1])}, and {parts[-1]}."


def _gain(analysis: Analysis) -> str:
    return (
        f"With free communication and nobody late, a step would take {ms(analysis.floor_ms)}: "
        f"{analysis.step_ms / analysis.floor_ms:.2f} times as fast."
    )


def _bucket(analysis: Analysis, culprit: Culprit) -> str:
    kind = {"tied": "the tied embedding ", "plain": "the embedding "}.get(culprit.embedding or "", "")
    name = kind + printable(culprit.parameter, 200)
    at_the_end = culprit.ready_share >= 0.97
    ready = "only as backward ends" if at_the_end else f"{percent(culprit.ready_share)} into backward"
    sentence = f"Bucket {culprit.bucket} ({size(culprit.bytes)}) leaves {ms(culprit.exposed_ms)} exposed. "
    if culprit.held_back:
        sentence += (
            f"It waits for {name}, ready {ready}, and holds back {count(culprit.held_back, 'bucket')}."
        )
    elif culprit.parameter_bytes is not None:
        whole = culprit.parameter_bytes >= 0.99 * culprit.bytes
        sentence += f"It is {'' if whole else 'mostly '}{name}, and is ready {ready}."
    else:
        sentence += f"Its last gradient is {name}, ready {ready}."
    return sentence + _beyond_the_bucket(analysis, culprit)


def _beyond_the_bucket(analysis: Analysis, culprit: Culprit) -> str:
    assert analysis.wire is not None
    exposed = [bucket for bucket in analysis.buckets if bucket.exposed_ms > 0]
    others_ms = sum(bucket.exposed_ms for bucket in exposed) - culprit.exposed_ms
    if analysis.wire.tail_ms > max(culprit.exposed_ms, others_ms):
        extra = f" and {size(analysis.extra_bytes)} of rows or late gradients" if analysis.extra_bytes else ""
        return f" More, {ms(analysis.wire.tail_ms)}, goes after the buckets, to the closing round{extra}."
    if others_ms > culprit.exposed_ms:
        total = size(sum(bucket.bytes for bucket in analysis.buckets))
        return f" In all, {len(exposed)} buckets are unfinished when backward ends; a step sends {total}."
    return ""


def _late(analysis: Analysis) -> str:
    if analysis.straggler:
        return _straggler(analysis.straggler)
    if len(analysis.settled.ranks) < 2:
        return "Unknown: there are no two ranks to compare."
    if len(analysis.settled) < FEWEST_STEPS:
        return "Unknown: there are too few steps to tell."
    if analysis.late_ms > 0.05 * analysis.step_ms:
        return "None stands out, though the ranks do not arrive together."
    return "None."


def _straggler(straggler: Straggler) -> str:
    often = "" if straggler.share_of_steps >= 0.9 else f" on {percent(straggler.share_of_steps)} of steps"
    also = f" Also late: {name_ranks(straggler.also_late)}." if straggler.also_late else ""
    return (
        f"Rank {straggler.rank} arrives {ms(straggler.late_ms)} after its peers{often}. "
        f"It loses {ms(straggler.phase_ms[straggler.phase])} {PHASES[straggler.phase]}.{also}"
    )


def _changes(analysis: Analysis, advice: Advice) -> list[str]:
    if advice.healthy:
        return ["Nothing in the config."]
    changes = []
    if straggler := analysis.straggler:
        where = _WHERE_TO_LOOK[straggler.phase]
        changes.append(f"No setting cures a late rank. On rank {straggler.rank}, look at {where}.")
    elif analysis.late_ms > max(analysis.wire_ms, analysis.contention_ms):
        changes.append(
            "Even out the ranks' work: give them batches of like cost, and each a core of its own."
        )
    if advice.exact:
        changes.append(
            f"{_setting(advice.exact)}: predicted step {ms(advice.exact.step_ms)}, same gradients."
        )
    if advice.shared_memory and analysis.wire_ms > 0.03 * analysis.step_ms:
        changes.append("--set transport=auto, which lets CPU ranks of one host reduce in shared memory.")
    if advice.lossy:
        changes.append(f"{_setting(advice.lossy)}: predicted step {ms(advice.lossy.step_ms)}, but lossy.")
    if changes:
        return changes
    cores = "Leave each rank a spare core, or do" if analysis.contention_ms > analysis.wire_ms else "Do"
    return [
        f"No setting is predicted to help. {cores} more work for each reduction: larger batches, or no_sync."
    ]


def _setting(prediction: Prediction) -> str:
    return " ".join(f"--set {setting}" for setting in str(prediction.scenario).split(", "))
