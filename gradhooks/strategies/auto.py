"""The `auto` strategy: the bucket edges that end the step soonest under the cost model.

Like MG-WFBP (arXiv 1912.09268), it merges gradients wherever waiting costs less than another start-up. It
searches by deadline: going backwards from one, each bucket takes as many gradients as it can while still
ending in time. Taking more never hurts the earlier buckets, so this finds a plan whenever one exists.

A plan made for one exact bandwidth is fragile. If the link is faster, it idles while large buckets fill; if
it is slower, buckets that left just in time are late. So the plan is the one that loses least on either.

Each bucket also costs the host some time, so later deadlines are tried while fewer buckets could pay.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from gradhooks.strategies.base import ParameterInfo
from gradhooks.strategies.cost import Link, step_cost, wire_bytes
from gradhooks.strategies.fixed import Size

# A bucket stops growing once its start-up is a fiftieth of its time. More would only raise the price of a
# gradient that comes later than measured. The bounds are in bytes. The upper one grows with the job, since a
# ring sends a bucket in one piece for each rank.
_AMORTISED, _LEAST_CAP, _MOST_CAP, _CAP_PER_RANK = 50, 1 << 20, 512 << 20, 4 << 20
_MEASURABLE = 32 << 10  # the time for fewer bytes is all latency and jitter, and says nothing of bandwidth
_SLACK = 0.003  # the share of backward that is always given up for fewer buckets
_SPREAD = (0.7, 1.4)  # transfer times to plan for, as multiples of the measured one


class Auto(Size):
    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> list[list[str]]:
        sent = [parameter for parameter in parameters if parameter.split != "rows"]
        if link is None or all(parameter.ready_ms is None for parameter in sent):
            return super().buckets(parameters, link)
        if sum(parameter.nbytes for parameter in sent) < _MEASURABLE:
            return [[parameter.name for parameter in parameters]]
        sent = [
            replace(p, nbytes=wire_bytes(p.nbytes, p.compact, link.ranks, link.scatters)) if p.compact else p
            for p in sent
        ]
        ready = list(accumulate((parameter.ready_ms or 0.0 for parameter in sent), max))
        links = [replace(link, ms_per_byte=link.ms_per_byte * factor) for factor in _SPREAD]

        def pack(stretch: float) -> list[range] | None:
            return _pack(sent, ready, links, [deadline * stretch for deadline in soonest])

        def cost(spans: list[range]) -> float:
            queue = [(ready[span[-1]], ends[span.stop] - ends[span.start]) for span in spans]
            return fmean(step_cost(queue, each) for each in links)

        ends = [0, *accumulate(parameter.nbytes for parameter in sent)]
        soonest = [_soonest_end(sent, ready, each) for each in links]
        least, slack = _least(pack, 1.0), _SLACK
        candidates = [pack(least * (1 + slack)) or []]
        while slack * min(soonest) < link.host_ms * len(candidates[0]):
            slack *= 1.5
            candidates.append(pack(least * (1 + slack)) or [])
        spans = min(filter(None, candidates), key=cost)
        buckets = [[sent[index].name for index in span] for span in spans]
        return buckets + [[parameter.name] for parameter in parameters if parameter.split == "rows"]

    def _is_full(self, nbytes: int, next_bytes: int) -> bool:
        """Until it has measured, a bucket closes once it has reached `bucket_size`, as DDP's do."""
        return max(nbytes, next_bytes) >= self.config.bucket_size


def _may_share(one: ParameterInfo, other: ParameterInfo) -> bool:
    return not (one.split or other.split) and one.compact == other.compact


def _cap(link: Link) -> float:
    amortised = link.capacity(_AMORTISED * (link.latency_ms + link.host_ms))
    return min(max(amortised, _LEAST_CAP), max(_MOST_CAP, _CAP_PER_RANK * link.ranks))


def _soonest_end(parameters: Sequence[ParameterInfo], ready: Sequence[float], link: Link) -> float:
    return _least(lambda deadline: _pack(parameters, ready, [link], [deadline]), max(ready[-1], 1e-6))


def _least(attempt: Callable[[float], object], low: float) -> float:
    """The least value from `low` up, within a fraction of the slack, for which `attempt` gives something."""
    high = low * (1 + _SLACK)
    while attempt(high) is None:
        low, high = high, high + 4 * (high - low)
    while high > low * (1 + _SLACK / 4):
        middle = (low + high) / 2
        low, high = (middle, high) if attempt(middle) is None else (low, middle)
    return high


def _pack(
    parameters: Sequence[ParameterInfo], ready: Sequence[float], links: Sequence[Link], deadlines: list[float]
) -> list[range] | None:
    """The fullest buckets that end by each link's deadline, or None if there are none."""
    cap = _cap(links[0])
    spans = []
    end = len(parameters)
    while end:
        start, nbytes = end - 1, parameters[end - 1].nbytes
        room = min(link.capacity(due - ready[start]) for link, due in zip(links, deadlines, strict=True))
        if nbytes > room:
            return None
        room = min(room, cap)
        while start and _may_share(parameters[start - 1], parameters[start]):
            if nbytes + parameters[start - 1].nbytes > room:
                break
            start, nbytes = start - 1, nbytes + parameters[start - 1].nbytes
        spans.append(range(start, end))
        deadlines = [due - link.time(nbytes) for link, due in zip(links, deadlines, strict=True)]
        end = start
    return spans[::-1]
