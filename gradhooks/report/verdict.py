"""The verdict: a few plain sentences on the largest loss, who causes it, and what to try."""

from collections.abc import Iterator
from typing import NamedTuple

from gradhooks.errors import name_ranks
from gradhooks.report import causes
from gradhooks.report.analysis import Analysis
from gradhooks.report.buckets import Culprit
from gradhooks.report.judgement import Judgement
from gradhooks.report.lateness import FEWEST_STEPS, Straggler
from gradhooks.report.pauses import Blame
from gradhooks.report.replay import Prediction
from gradhooks.report.savings import find_savings
from gradhooks.report.text import count, ms, percent, printable, size

SHOWN_LATE_RANKS = 8
PARTS = {
    "compute": "compute",
    "optimizer": "optimizer",
    "input": "input",
    "communication": "communication",
    "late_rank": "waiting for a late rank",
    "pauses": "pauses",
    "start_up": "start-up",
    "restarts": "restarts",
    "membership": "ranks leaving and joining",
}
PHASES = {
    "before_forward": "before forward",
    "optimizer": "in the optimizer",
    "forward": "in forward",
    "backward": "in backward",
    "communication": "in communication",
}
_DOING = {
    "gc": "in Python's collector",
    "data_loader": "in the data loader",
    "checkpoint": "saving or loading a checkpoint",
    "compiling": "compiling",
}
_CURES = {
    "gc": "Call gc.freeze() after set-up, or gc.disable() and collect on all ranks in the same step.",
    "data_loader": "Give the data loader more workers, keep them (persistent_workers=True), prefetch more, "
    "or bring the data nearer.",
    "checkpoint": "Save less often, or in the background with torch.distributed.checkpoint.async_save.",
    "compiling": "Find what recompiles with TORCH_LOGS=recompiles.",
}
_WHERE_TO_LOOK = {
    "before_forward": "data loading, logging and saving",
    "optimizer": "the optimizer's step, and what else runs on the device",
    "forward": "the size of the batches, any evaluation, and what else runs on the device",
    "backward": "gradient hooks, and what else runs on the device",
}


class Line(NamedTuple):
    label: str
    text: str


def headline(judgement: Judgement) -> str:
    analysis, cause = judgement.analysis, judgement.cause
    if born := judgement.nonfinite:
        attempt = f" of attempt {born.attempt}" if len(judgement.run.attempts) > 1 else ""
        where = f"rank {born.rank}, in {printable(born.parameter, 200)}"
        return f"A NaN or an infinity was born at step {born.step:,}{attempt} on {where}."
    if cause in ("restarts", "membership"):
        seconds = judgement.seconds
        what = (
            count(judgement.run.restarts, "restart") if cause == "restarts" else "ranks leaving and joining"
        )
        share = percent(seconds[cause] / sum(seconds.values()))
        return f"The job lost {ms(1000 * seconds[cause])} to {what}, which is {share} of the run."
    if cause == "fault" and (fault := judgement.fault):
        what = "met an error" if fault["level"] == "error" else "is stuck, or was when it ended"
        return f"The job {what}: {printable(' '.join(fault['message'].splitlines()), 200)}"
    if cause != "healthy":
        return _loss(analysis, cause)
    step = ms(analysis.account.step_ms)
    if analysis.attempt.world == 1:
        return f"This job has one rank, so nothing goes over a wire. A mean step takes {step}."
    return (
        f"This job is healthy: it loses {percent(1 - 1 / judgement.most_to_gain)} of a mean step of {step}."
    )


def lines(judgement: Judgement) -> list[Line]:
    analysis = judgement.analysis
    found = [line for cause in judgement.causes for line in _explain(judgement, cause)]
    if analysis.attempt.world > 1 and "late_rank" not in judgement.causes:
        found += _late(analysis) if analysis.stragglers else [Line("Late rank", _nobody_late(analysis))]
    if judgement.overflows:
        skipped = count(judgement.overflows, "step")
        found.append(Line("Overflows", f"GradScaler skipped {skipped}, which is how it finds its scale."))
    if (savings := find_savings(analysis)) and (
        savings.saved_bytes > 0 or "communication" in judgement.causes
    ):
        found.append(Line("Bytes", str(savings)))
    if judgement.advice.should_shard and (sharding := judgement.advice.sharding):
        gains = f"predicted step {ms(sharding.step_ms)}, and {size(sharding.saved_memory_bytes)} less memory"
        found.append(Line("Sharding", f"{_setting(sharding)}: {gains} on each rank, with the same weights."))
    gain, step_ms = judgement.most_to_gain, analysis.account.step_ms
    best = f"With nothing lost, a mean step would take {ms(step_ms / gain)}: {gain:.2f} times as fast."
    totals = [Line("Time", _time(judgement)), Line("Steps", _steps(analysis)), Line("Most to gain", best)]
    return found + totals + list(_other_attempts(judgement))


def doing(blame: Blame) -> str:
    """As in "in the data loader, at train.py:31 in main". Empty if it is not known."""
    line = None if blame.line in (None, "library code") else f"at {printable(blame.line, 200)}"
    return ", ".join(filter(None, [_DOING.get(blame.doing or ""), line]))


def _where(blame: Blame) -> str:
    return ", ".join(filter(None, [PHASES[blame.phase], doing(blame)]))


def _loss(analysis: Analysis, cause: str) -> str:
    account, part = analysis.account, "late_rank" if cause == "uneven" else cause
    times = f"{ms(account.mean_ms[part])} of a mean {ms(account.step_ms)}"
    cost = f"{percent(account.share(part))} of a step ({times})"
    if cause == "late_rank":
        late = [each.rank for each in analysis.stragglers]
        return f"{name_ranks(late).capitalize()} {'hold' if late[1:] else 'holds'} the job up for {cost}."
    return {
        "input": f"The job waits for input for {cost}.",
        "pauses": f"Pauses take {cost}.",
        "uneven": f"The ranks' work is uneven, and waiting for the last takes {cost}.",
        "communication": f"Exposed communication is {cost}.",
    }[cause]


def _explain(judgement: Judgement, cause: str) -> Iterator[Line]:
    analysis = judgement.analysis
    if cause != judgement.cause and cause not in ("restarts", "membership", "fault"):
        yield Line("Also", _loss(analysis, cause))
    if cause == "nonfinite" and (born := judgement.nonfinite):
        alone = len(born.ranks) < judgement.run.attempts[born.attempt].world
        whose = f"It was in the own gradient of {name_ranks(born.ranks)}, before the sum over ranks."
        yield Line("Not finite", f"{whose} Unless the script skipped that step, the weights are spoilt.")
        look = "the batch and the device there" if alone else "the loss, the learning rate and the precision"
        yield Line("Change", f"Look at {look}. To stop at such a step: --set watchdog.on_nonfinite=error.")
    elif cause == "communication":
        yield from _communication(judgement)
    elif cause == "late_rank" and (straggler := analysis.straggler):
        yield from _late(analysis)
        look = f"On rank {straggler.rank}, look at {_WHERE_TO_LOOK[straggler.phase]}."
        cure = _CURES.get(analysis.account.blame[cause].doing or "", "No setting cures a late rank.")
        yield Line("Change", f"{look} {cure}")
    elif cause == "uneven":
        yield Line(
            "Uneven",
            f"No rank is to blame. They differ most {PHASES[analysis.account.blame['late_rank'].phase]}.",
        )
        yield Line(
            "Change", "Even out the ranks' work: batch by length or by tokens, and give each its own core."
        )
    elif cause in ("input", "pauses"):
        yield from _idle(analysis, cause)
    elif cause == "restarts" and cause == judgement.cause:
        yield Line(
            "Change", "Find in the job's log why it restarted. Work since a checkpoint was lost as well."
        )


def _idle(analysis: Analysis, cause: str) -> Iterator[Line]:
    blame = analysis.account.blame[cause]
    who = f"mostly on {name_ranks(blame.ranks)}" if blame.ranks else "spread over the ranks"
    if cause == "pauses":
        often = f"{analysis.account.pauses:,} of {count(round(analysis.sample.steps), 'step')}"
        yield Line("Pauses", f"They come in {often}, {who}, and mostly {_where(blame)}.")
        yield Line("Change", _CURES.get(blame.doing or "", f"Look at {_WHERE_TO_LOOK[blame.phase]}."))
        return
    hedge = "" if blame.doing or analysis.account.mean_ms["optimizer"] else " It may include the optimizer."
    yield Line("Input", f"That time is {who}, {_where(blame)}.{hedge}")
    load = "Load data in the background, as a DataLoader with workers does, and log or save less often."
    yield Line("Change", _CURES.get(blame.doing or "", load))


def _time(judgement: Judgement) -> str:
    seconds = judgement.seconds
    total = sum(seconds.values())
    parts = [
        f"{PARTS[part]} {percent(time / total)}" for part, time in seconds.items() if time >= total / 1000
    ]
    return f"{ms(1000 * total)}: {', '.join(parts)}."


def _steps(analysis: Analysis) -> str:
    figures = f"Mean {ms(analysis.account.step_ms)}, median {ms(analysis.step_ms)}"
    figures += f", 99th percentile {ms(analysis.sample.percentile(0.99))}."
    slowest = analysis.slowest[0]
    if slowest.step_ms < 1.5 * analysis.step_ms:
        return figures
    who = name_ranks(slowest.blame.ranks) if slowest.blame.ranks else "the ranks"
    lost = f"{who} lost {ms(slowest.lost_ms)} {_where(slowest.blame)}"
    return f"{figures} Step {slowest.step:,} took {ms(slowest.step_ms)}: {lost}."


def _other_attempts(judgement: Judgement) -> Iterator[Line]:
    for number, other in list(judgement.analyses.items())[-5:]:
        large = causes.large_losses(other) if other.sample.steps >= FEWEST_STEPS else {}
        if (
            number != judgement.attempt
            and (cause := next(iter(large), None))
            and cause not in judgement.causes
        ):
            yield Line(f"Attempt {number}", f"{_loss(other, cause)} For more, pass --attempt {number}.")


def _late(analysis: Analysis) -> list[Line]:
    first, *others = analysis.stragglers
    blame = analysis.account.blame["late_rank"]
    found = [_straggler(first, doing(blame) if blame.phase == first.phase else "")]
    found += [_straggler(each, "") for each in others[: SHOWN_LATE_RANKS - 1]]
    if rest := others[SHOWN_LATE_RANKS - 1 :]:
        least, most = (ms(pick(each.late_ms for each in rest)) for pick in (min, max))
        found.append(f"Also late, by {least} to {most}: {name_ranks([each.rank for each in rest])}.")
    return [Line("Late rank", text) for text in found]


def _straggler(straggler: Straggler, place: str) -> str:
    often = "" if straggler.share_of_steps >= 0.9 else f" on {percent(straggler.share_of_steps)} of steps"
    where = ", ".join(filter(None, [PHASES[straggler.phase], place]))
    return (
        f"Rank {straggler.rank} arrives {ms(straggler.late_ms)} after its peers{often}. "
        f"It loses {ms(straggler.phase_ms[straggler.phase])} {where}."
    )


def _nobody_late(analysis: Analysis) -> str:
    if len(analysis.settled.ranks) < 2:
        return "Unknown: there are no two ranks to compare."
    if len(analysis.settled) < FEWEST_STEPS:
        return "Unknown: there are too few steps to tell."
    if analysis.account.share("late_rank") > 0.05:
        return "None stands out, though the ranks do not arrive together."
    return "None."


def _communication(judgement: Judgement) -> Iterator[Line]:
    analysis, advice = judgement.analysis, judgement.advice
    times = analysis.account.communication_ms
    names = {
        "wire": "on the wire",
        "contention": "of CPU that the reduction takes from backward",
        "collectives": "in the script's own collectives, or other wrappers'",
        "gather": "waiting for the sharded optimizer's new weights",
    }
    parts = [
        f"{ms(times[key])} {name}" for key, name in names.items() if times[key] > 0.02 * sum(times.values())
    ]
    if len(parts) > 1 or times["wire"] < max(times.values()):
        yield Line("Split", f"{', '.join(parts)}.")
    if analysis.culprit and analysis.wire_ms > 0.02 * analysis.step_ms:
        yield Line("Bucket", _bucket(analysis, analysis.culprit))
    changes = []
    if times["wire"] > 2 * analysis.wire_ms + 0.05 * analysis.step_ms:
        changes.append("The link is slow in bursts. Look at what else uses it, such as checkpoints or data.")
    if 2 * times["collectives"] > sum(times.values()):
        changes.append("Call the script's own collectives less often, or with async_op=True.")
    if times["gather"] > 0.03 * analysis.step_ms and not analysis.setting("optimizer", "overlap"):
        changes.append("--set optimizer.overlap=true, which gathers the new weights during the next forward.")
    if advice.exact:
        changes.append(
            f"{_setting(advice.exact)}: predicted step {ms(advice.exact.step_ms)}, same gradients."
        )
    if advice.shared_memory and analysis.wire_ms > 0.03 * analysis.step_ms:
        changes.append("--set transport=auto, which lets CPU ranks of one host reduce in shared memory.")
    if advice.lossy:
        changes.append(f"{_setting(advice.lossy)}: predicted step {ms(advice.lossy.step_ms)}, but lossy.")
    cores = "Leave each rank a spare core, or do" if times["contention"] > times["wire"] else "Do"
    more = (
        f"No setting is predicted to help. {cores} more work for each reduction: larger batches, or no_sync."
    )
    yield from (Line("Change", change) for change in changes or ([] if advice.should_shard else [more]))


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
        return f" In all, {len(exposed)} buckets are unfinished when backward ends; the buckets hold {total}."
    return ""


def _setting(prediction: Prediction) -> str:
    return " ".join(f"--set {setting}" for setting in str(prediction.scenario).split(", "))
