"""The verdict: a few plain sentences on the largest loss, who causes it, and what to try."""

from collections.abc import Iterator

from gradhooks.errors import name_ranks
from gradhooks.report import causes, communication
from gradhooks.report.analysis import Analysis
from gradhooks.report.judgement import Judgement
from gradhooks.report.lateness import FEWEST_STEPS, Straggler
from gradhooks.report.savings import find_savings
from gradhooks.report.text import count, ms, percent, size
from gradhooks.report.wording import PARTS, PHASES, Line, doing, where

SHOWN_LATE_RANKS = 8
_NOTABLE = 0.01  # of the steps' time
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
    "forward": "the size of the batches, any passes under no_grad, and what else runs on the device",
    "backward": "gradient hooks, and what else runs on the device",
}


def headline(judgement: Judgement) -> str:
    """For a job that did not fail."""
    analysis, cause = judgement.analysis, next(iter(judgement.causes), None)
    if cause in ("restarts", "membership"):
        seconds = judgement.seconds
        what = (
            count(judgement.run.restarts, "restart") if cause == "restarts" else "ranks leaving and joining"
        )
        share = percent(seconds[cause] / sum(seconds.values()))
        return f"The job lost {ms(1000 * seconds[cause])} to {what}, which is {share} of the run."
    if cause:
        return _loss(analysis, cause)
    step = ms(analysis.account.step_ms)
    if analysis.attempt.world == 1:
        return f"This job has one rank, so nothing goes over a wire. A mean step takes {step}."
    return (
        f"This job is healthy: it loses {percent(1 - 1 / judgement.most_to_gain)} of a mean step of {step}."
    )


def lines(judgement: Judgement, leading: str) -> list[Line]:
    """`leading` is the cause that the headline has stated."""
    analysis = judgement.analysis
    found = [line for cause in judgement.causes for line in _explain(judgement, cause, cause == leading)]
    if analysis.attempt.world > 1 and "late_rank" not in judgement.causes:
        found += _late(analysis) if analysis.stragglers else [Line("Late rank", _nobody_late(analysis))]
    if analysis.account.share("evaluation") >= _NOTABLE:
        found += _evaluation(analysis)
    if judgement.overflows:
        skipped = count(judgement.overflows, "step")
        found.append(Line("Overflows", f"GradScaler skipped {skipped}, which is how it finds its scale."))
    if (savings := find_savings(analysis)) and (
        savings.saved_bytes > 0 or "communication" in judgement.causes
    ):
        found.append(Line("Bytes", str(savings)))
    if judgement.advice.switch:
        found += communication.switching(judgement)
    elif judgement.advice.should_shard and (sharding := judgement.advice.sharding):
        memory = f"{size(sharding.saved_memory_bytes)} less memory on each rank"
        found.append(
            Line("Sharding", f"{communication.predicted(sharding)}, and {memory}, with the same weights.")
        )
    gain, step_ms = judgement.most_to_gain, analysis.account.step_ms
    best = f"With nothing lost, a mean step would take {ms(step_ms / gain)}: {gain:.2f} times as fast."
    totals = [Line("Time", _time(judgement)), Line("Steps", _steps(analysis)), Line("Most to gain", best)]
    return found + totals + list(_other_attempts(judgement))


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


def _explain(judgement: Judgement, cause: str, leads: bool) -> Iterator[Line]:
    analysis = judgement.analysis
    if not leads and cause not in ("restarts", "membership"):
        yield Line("Also", _loss(analysis, cause))
    if cause == "communication":
        yield from communication.explain(judgement)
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
            "Change",
            "Even out the ranks' work: divide each batch with gradhooks.data.BatchSampler(lengths=...), "
            "and give each rank its own core.",
        )
    elif cause in ("input", "pauses"):
        yield from _idle(analysis, cause)
    elif cause == "restarts" and leads:
        yield Line(
            "Change", "Find in the job's log why it restarted. Work since a checkpoint was lost as well."
        )


def _idle(analysis: Analysis, cause: str) -> Iterator[Line]:
    blame = analysis.account.blame[cause]
    who = f"mostly on {name_ranks(blame.ranks)}" if blame.ranks else "spread over the ranks"
    if cause == "pauses":
        often = f"{analysis.account.pauses:,} of {count(round(analysis.sample.steps), 'step')}"
        yield Line("Pauses", f"They come in {often}, {who}, and mostly {where(blame)}.")
        yield Line("Change", _CURES.get(blame.doing or "", f"Look at {_WHERE_TO_LOOK[blame.phase]}."))
        return
    hedge = "" if blame.doing or analysis.account.mean_ms["optimizer"] else " It may include the optimizer."
    yield Line("Input", f"That time is {who}, {where(blame)}.{hedge}")
    load = "Load data in the background, as a DataLoader with workers does, and log or save less often."
    yield Line("Change", _CURES.get(blame.doing or "", load))


def _evaluation(analysis: Analysis) -> Iterator[Line]:
    evaluation, sample, share = analysis.evaluation, analysis.sample, analysis.account.share("evaluation")
    often = f"{round(sample.weights[evaluation.ms > 0].sum()):,} of {count(round(sample.steps), 'step')}"
    yield Line("Evaluation", f"It comes in {often}, takes {percent(share)} of a mean step, and is no loss.")
    if len(evaluation.ranks) < len(sample.table.ranks):
        who = f"{name_ranks(evaluation.ranks)} {'evaluate' if evaluation.ranks[1:] else 'evaluates'}"
        yield Line(
            "Evaluation", f"Only {who}, and the others wait. Sharing it among all ranks would shorten it."
        )


def _time(judgement: Judgement) -> str:
    seconds = judgement.seconds
    total = sum(seconds.values())
    parts = [
        f"{PARTS[part]} {percent(time / total)}" for part, time in seconds.items() if time >= total / 1000
    ]
    return f"{ms(1000 * total)}: {', '.join(parts)}."


def _steps(analysis: Analysis) -> str:
    aside = ". Without evaluation:" if analysis.account.share("evaluation") >= _NOTABLE else ","
    figures = f"Mean {ms(analysis.account.step_ms)}{aside} median {ms(analysis.step_ms)}"
    figures += f", 99th percentile {ms(analysis.sample.percentile(0.99))}."
    if not (slowest := analysis.outlier):
        return figures
    who = name_ranks(slowest.blame.ranks) if slowest.blame.ranks else "the ranks"
    took = ms(slowest.step_ms)
    took += f", with {ms(slowest.evaluation_ms)} of evaluation" if slowest.evaluation_ms else ""
    lost = f"{who} lost {ms(slowest.lost_ms)} {where(slowest.blame)}"
    return f"{figures} Step {slowest.step:,} took {took}: {lost}."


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
    found[0] += f" Step {first.step:,} is an example."
    found += [_straggler(each, "") for each in others[: SHOWN_LATE_RANKS - 1]]
    if rest := others[SHOWN_LATE_RANKS - 1 :]:
        least, most = (ms(pick(each.late_ms for each in rest)) for pick in (min, max))
        found.append(f"Also late, by {least} to {most}: {name_ranks([each.rank for each in rest])}.")
    cost_ms = analysis.account.mean_ms["late_rank"]
    if analysis.account.hidden_delay_ms > max(0.25 * cost_ms, _NOTABLE * analysis.step_ms):
        hidden = "The rest of the delay is hidden behind communication, which keeps the link busy anyway."
        found.append(f"Waiting for a late rank adds only {ms(cost_ms)} to a mean step. {hidden}")
    return [Line("Late rank", text) for text in found]


def _straggler(straggler: Straggler, place: str) -> str:
    often = "" if straggler.share_of_steps >= 0.9 else f" on {percent(straggler.share_of_steps)} of steps"
    phase = ", ".join(filter(None, [PHASES[straggler.phase], place]))
    return (
        f"Rank {straggler.rank} arrives {ms(straggler.late_ms)} after its peers{often}. "
        f"It spends {ms(straggler.phase_ms[straggler.phase])} more {phase}."
    )


def _nobody_late(analysis: Analysis) -> str:
    if len(analysis.settled.ranks) < 2:
        return "Unknown: there are no two ranks to compare."
    if len(analysis.settled) < FEWEST_STEPS:
        return "Unknown: there are too few steps to tell."
    if analysis.account.share("late_rank") > 0.05:
        return "None stands out, though the ranks do not arrive together."
    return "None."
