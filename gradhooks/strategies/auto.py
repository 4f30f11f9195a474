"""The `auto` strategy: the bucket edges that end the step soonest under the cost model.

Like MG-WFBP (arXiv 1912.09268), it merges gradients wherever waiting costs less than another start-up. It
searches by deadline: going backwards from one, each bucket takes as many gradients as it can while still
ending in time. Taking more never hurts the earlier buckets, so this finds a plan whenever one exists.
"""

from collections.abc import Sequence
from itertools import accumulate

from gradhooks.strategies.base import ParameterInfo
from gradhooks.strategies.cost import Link
from gradhooks.strategies.fixed import Size

_LARGEST = 32 << 20  # start-up cost is negligible here, and a larger bucket only raises the price of a delay
_SLACK = 0.003  # the share of the step given up for fewer buckets, each of which also costs host time
_CAUTION = 1.25  # plan for a link this much slower than measured, so that jitter is absorbed


class Auto(Size):
    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> list[list[str]]:
        if link is None or all(parameter.ready_ms is None for parameter in parameters):
            return super().buckets(parameters, link)
        sent = [parameter for parameter in parameters if parameter.split != "rows"]
        ready = list(accumulate((parameter.ready_ms or 0.0 for parameter in sent), max))
        link = Link(link.latency_ms, link.ms_per_byte * _CAUTION)

        early = ready[-1] if sent else 0.0
        late = early + sum(link.time(parameter.nbytes) for parameter in sent) + 1e-6
        while late - early > late * _SLACK / 4 + 1e-6:
            middle = (early + late) / 2
            if _pack(sent, ready, link, middle) is None:
                early = middle
            else:
                late = middle
        buckets = _pack(sent, ready, link, late * (1 + _SLACK))
        assert buckets is not None
        return buckets + [[parameter.name] for parameter in parameters if parameter.split == "rows"]


def _pack(
    parameters: Sequence[ParameterInfo], ready: Sequence[float], link: Link, deadline: float
) -> list[list[str]] | None:
    """The fullest buckets that all end by `deadline`, or None if there are none."""
    buckets = []
    end = len(parameters)
    while end:
        start = end - 1
        nbytes = parameters[start].nbytes
        room = deadline - ready[start]
        if link.time(nbytes) > room:
            return None
        while start and not (parameters[start].split or parameters[start - 1].split):
            more = nbytes + parameters[start - 1].nbytes
            if more > _LARGEST or link.time(more) > room:
                break
            start, nbytes = start - 1, more
        buckets.append([parameter.name for parameter in parameters[start:end]])
        deadline -= link.time(nbytes)
        end = start
    return buckets[::-1]
