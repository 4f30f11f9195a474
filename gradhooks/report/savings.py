"""The bytes that the compact hop and split embeddings save, and what keeps them from saving more.

Bytes are counted as the size of an all-reduce that sends as much, so DDP's are those of the gradients.
"""

from dataclasses import dataclass

from gradhooks.report.analysis import Analysis
from gradhooks.report.buckets import compact_dtype
from gradhooks.report.run import Record
from gradhooks.report.text import percent, printable, size
from gradhooks.strategies.cost import compact_share, gather_bytes, wire_bytes

_NOTABLE = 0.02  # of the gradients' bytes
_CAUSES = "a layer that runs in float32, accumulation or a penalty term"


@dataclass(frozen=True)
class Savings:
    """In a mean step."""

    gradient_bytes: int
    sent_bytes: int
    saved_bytes: int
    repaired_bytes: int
    obstacles: list[str]

    def __str__(self) -> str:
        if self.saved_bytes <= 0:
            return " ".join([f"A step sends {size(self.sent_bytes)}, and saves nothing.", *self.obstacles])
        share = percent(self.saved_bytes / self.gradient_bytes)
        saved = (
            f"A step saves {size(self.saved_bytes)} of {size(self.gradient_bytes)} ({share}), with no loss."
        )
        return " ".join([saved, *self.obstacles])


def find_savings(analysis: Analysis) -> Savings | None:
    """None for one rank, for a watched job, or where a codec decides what is sent."""
    ranks, plan, scatters = analysis.attempt.world, analysis.plan, analysis.scatters
    if (
        ranks == 1
        or not plan
        or analysis.wrapper.watched
        or analysis.setting("codec", "name", "none") != "none"
    ):
        return None
    if (total := sum(bucket["bytes"] for bucket in plan["buckets"])) <= 0:
        return None
    queue = [bucket for bucket in plan["buckets"] if bucket.get("split") != "rows"]
    sent = sum(
        wire_bytes(bucket["bytes"], compact_dtype(bucket, "compact"), ranks, scatters) for bucket in queue
    )
    if analysis.is_sharded:  # a reduce-scatter and a gather each send half of what an all-reduce does
        gathered = sum(each["weight_bytes"] for each in analysis.wrapper.optimizers) or total
        sent = sent // (2 if scatters else 1) + gathered // 2
    repaired = round(analysis.cut_off_bytes)
    sent += repaired + round(gather_bytes(analysis.extra_bytes, ranks))
    return Savings(total, sent, total - sent, repaired, _obstacles(analysis, queue, total))


def _obstacles(analysis: Analysis, queue: list[Record], total: int) -> list[str]:
    profile = {each["name"]: each for each in (analysis.wrapper.profile or {"parameters": []})["parameters"]}
    compact = {name for bucket in queue if compact_dtype(bucket, "compact") for name in bucket["parameters"]}
    plain = [name for bucket in queue for name in bucket["parameters"] if name not in compact]
    others = [profile[name] for name in plain if name in profile and profile[name]["dtype"] == "float32"]
    wide = [each for each in others if not compact_dtype(each, "fits")]
    wide_bytes = sum(each["bytes"] for each in wide)
    fitting_bytes = sum(each["bytes"] for each in others) - wide_bytes
    saving, found = percent(0.25 if analysis.is_sharded else 1 - compact_share(analysis.attempt.world)), []
    if fitting_bytes > _NOTABLE * total:
        found.append(
            f"{size(fitting_bytes)} of 16-bit values travel in float32, {_why_not(analysis, bool(compact))}."
        )
    if wide_bytes > (1 - _NOTABLE) * total:
        found.append(
            "The gradients are true float32. Under autocast, with no accumulation or penalty term, most "
            f"would be 16-bit values, and the compact hop would save {saving} of those."
        )
    elif wide_bytes > _NOTABLE * total:
        largest = printable(max(wide, key=lambda each: each["bytes"])["name"], 200)
        found.append(f"{size(wide_bytes)} are true float32, as from {_CAUSES}. The largest is {largest}.")
    if analysis.cut_off_bytes > _NOTABLE * total:
        found.append(f"{size(analysis.cut_off_bytes)} are sent again as repairs, as after {_CAUSES}.")
    if compact and not found:
        found.append(f"The compact hop saves {saving} at most. To send less takes a lossy codec.")
    return found


def _why_not(analysis: Analysis, some_are_compact: bool) -> str:
    if not analysis.setting("strategy", "compact", True):
        return "since strategy.compact is false"
    if analysis.setting("strategy", "plan"):
        return "since the pinned plan says so"
    if analysis.setting("strategy", "name", "auto") != "auto":
        return "since only the strategy auto uses the compact hop"
    if some_are_compact:
        return "since they share a bucket or a tied embedding with float32 ones"
    return "since the compact hop is no faster on this link"
