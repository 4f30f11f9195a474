"""The verdict's lines on exposed communication: where it goes, and what would shorten it."""

from collections.abc import Iterator

import numpy as np

from gradhooks.report.advice import WORTH_A_CHANGE
from gradhooks.report.analysis import Analysis
from gradhooks.report.buckets import Culprit
from gradhooks.report.call_sites import CallSite
from gradhooks.report.judgement import Judgement
from gradhooks.report.replay import Prediction
from gradhooks.report.text import count, ms, percent, printable, shortened, size
from gradhooks.report.wording import Line

SHOWN_CALL_SITES = 4


def explain(judgement: Judgement) -> Iterator[Line]:
    analysis, advice = judgement.analysis, judgement.advice
    times, watched = analysis.account.communication_ms, analysis.wrapper.watched
    names = {
        "wire": "on the wire",
        "contention": "of CPU that the reduction takes from backward",
        "collectives": "in the script's own collectives, or other wrappers'",
        "gather": "waiting for FSDP2's weights"
        if watched
        else "waiting for the sharded optimizer's new weights",
    }
    parts = [
        f"{ms(times[key])} {name}" for key, name in names.items() if times[key] > 0.02 * sum(times.values())
    ]
    if len(parts) > 1 or times["wire"] < max(times.values()):
        yield Line("Split", f"{', '.join(parts)}.")
    if analysis.culprit and analysis.least_wait_ms > 0.02 * analysis.step_ms:
        yield Line("Bucket", _bucket(analysis, analysis.culprit))
    changes = []
    if times["wire"] > 2 * analysis.account.median_wire_ms + 0.05 * analysis.step_ms:
        changes.append("The link is slow in bursts. Look at what else uses it, such as checkpoints or data.")
    if 3 * times["collectives"] > sum(times.values()):
        sites = [site for site in analysis.call_sites if site.ms > 0.05 * times["collectives"]]
        yield from (Line("Collectives", _call_site(site)) for site in sites[:SHOWN_CALL_SITES])
        changes.append(
            "Make the calls above less often, merge them into fewer calls, or pass async_op=True."
            if sites
            else "Call the script's own collectives less often, or with async_op=True."
        )
    if (extra := round(np.median(analysis.steady["extra_reductions"]))) > 0 and times["wire"] > max(
        times.values()
    ) / 2:
        changes.append(
            f"Each step reduces gradients {extra + 1:,} times. Run all but the last backward under no_sync()."
        )
    if watched == "fsdp2" and times["gather"] > 0.03 * analysis.step_ms:
        changes.append(
            "If memory allows, pass reshard_after_forward=False to fully_shard, which saves the gather in "
            "backward. A MixedPrecisionPolicy with 16-bit parameters halves each gather."
        )
    elif times["gather"] > 0.03 * analysis.step_ms and not analysis.setting("optimizer", "overlap"):
        changes.append("--set optimizer.overlap=true, which gathers the new weights during the next forward.")
    if watched == "other" and times["collectives"] > max(times.values()) / 2:
        changes.append(
            "If those calls all-reduce gradients, gradhooks.DataParallel would run them during backward."
        )
    if advice.exact and not watched:  # a watched job has lines of its own for that
        changes.append(f"{predicted(advice.exact)}, same gradients.")
    if advice.shared_memory and times["wire"] > 0.03 * analysis.step_ms:
        changes.append("--set transport=auto, which lets CPU ranks of one host reduce in shared memory.")
    if advice.lossy:
        changes.append(f"{predicted(advice.lossy)}, but lossy.")
    cores = "Leave each rank a spare core, or do" if times["contention"] > times["wire"] else "Do"
    more = f"{cores} more work for each reduction: larger batches, or no_sync."
    more = more if watched else f"No setting is predicted to help. {more}"
    has_other_advice = advice.should_shard or advice.exact
    yield from (Line("Change", change) for change in changes or ([] if has_other_advice else [more]))


def switching(judgement: Judgement) -> Iterator[Line]:
    """For a watched DDP: what our wrapper is predicted to gain, without sharding and with it."""
    analysis, advice = judgement.analysis, judgement.advice

    def gain(prediction: Prediction) -> str:
        ratio = analysis.step_ms / prediction.step_ms
        speed = "about as fast" if abs(ratio - 1) < WORTH_A_CHANGE else f"{ratio:.2f} times as fast"
        return f"{predicted(prediction)} against {ms(analysis.step_ms)}, {speed}"

    if advice.switch:
        yield Line("Switch", f"{gain(advice.switch)}, with the same gradients.")
    if advice.switch and advice.sharding:
        memory = f"{size(advice.sharding.saved_memory_bytes)} less memory on each rank"
        yield Line("Switch", f"{gain(advice.sharding)}, and {memory}, with the same weights.")
    one_host = len({start["host"] for start in analysis.attempt.starts.values()}) == 1
    if advice.switch and one_host and analysis.model["device"] == "cpu":
        yield Line(
            "Switch", "CPU ranks of one host would also reduce in shared memory, which is not counted."
        )


def predicted(prediction: Prediction) -> str:
    """The options that make a change, and the step that is predicted with them."""
    changes = str(prediction.scenario).split(", ")
    options = " ".join(change if change.startswith("--") else f"--set {change}" for change in changes)
    return f"{options}: predicted step {ms(prediction.step_ms)}"


def _call_site(site: CallSite) -> str:
    calls = f"{site.calls:.2g}" if site.calls < 10 else f"{site.calls:,.0f}"
    cost = f"{calls} {'call' if calls == '1' else 'calls'} and {ms(site.ms)} a step"
    return f"{printable(shortened(site.site, 300))}: {cost}."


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
        what = "DDP's copies into .grad" if analysis.stock else f"the closing round{extra}"
        return f" More, {ms(analysis.wire.tail_ms)}, goes after the buckets, to {what}."
    if others_ms > culprit.exposed_ms:
        total = size(sum(bucket.bytes for bucket in analysis.buckets))
        return f" In all, {len(exposed)} buckets are unfinished when backward ends; the buckets hold {total}."
    return ""
