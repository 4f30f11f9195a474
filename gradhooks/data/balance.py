"""Divide one global batch so that the ranks finish together.

Every rank computes the same division from the same lengths, so the ranks need no communication. A sample is
named by its position in the global batch.
"""

import heapq
from collections.abc import Sequence

Division = list[list[list[int]]]
"""For each rank, its micro-batches. For each micro-batch, its samples."""

_PRECISION = 1e-7  # of the search for a padded micro-batch's limit, as a share of the longest sample


def by_count(samples: int, world: int, accumulation: int) -> Division:
    """Deal the samples out in turn, so that the micro-batches' sizes differ by at most one."""
    parts = world * accumulation
    return [
        [list(range(micro * world + rank, samples, parts)) for micro in range(accumulation)]
        for rank in range(world)
    ]


def by_cost(lengths: Sequence[float], world: int, accumulation: int, padded: bool) -> Division:
    """Keep the slowest rank's cost low. There must be at least one sample for each micro-batch."""

    def slowest(division: Division) -> float:
        return max(sum(cost([lengths[n] for n in micro], padded) for micro in share) for share in division)

    balanced = (_divide_padded if padded else _divide_packed)(lengths, world, accumulation)
    # The greedy methods are not always optimal, so dealing in turn wins on a rare batch.
    return min(balanced, by_count(len(lengths), world, accumulation), key=slowest)


def cost(lengths: Sequence[float], padded: bool) -> float:
    """The number of tokens that the model computes for one micro-batch."""
    return len(lengths) * max(lengths) if padded else sum(lengths)


def _divide_packed(lengths: Sequence[float], world: int, accumulation: int) -> Division:
    division = []
    for share in _fill_evenly(lengths, world, least=accumulation):
        micro_batches = _fill_evenly([lengths[n] for n in share], accumulation, least=1)
        division.append([[share[n] for n in micro] for micro in micro_batches])
    return division


def _divide_padded(lengths: Sequence[float], world: int, accumulation: int) -> Division:
    micro_batches = _group_by_length(lengths, world * accumulation)
    costs = [cost([lengths[n] for n in micro], padded=True) for micro in micro_batches]
    return [[micro_batches[n] for n in share] for share in _fill_evenly(costs, world, least=accumulation)]


def _fill_evenly(costs: Sequence[float], count: int, least: int) -> list[list[int]]:
    """Put each item, costliest first, into the cheapest of `count` bins. Each bin gets `least` or more."""
    bins: list[list[int]] = [[] for _ in range(count)]
    cheapest = [(0.0, number) for number in range(count)]
    spare = len(costs) - count * least  # the items that are not needed to bring every bin up to `least`
    for item in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        while not spare and len(bins[cheapest[0][1]]) >= least:
            heapq.heappop(cheapest)
        total, number = cheapest[0]
        spare -= len(bins[number]) >= least
        bins[number].append(item)
        heapq.heapreplace(cheapest, (total + costs[item], number))
    return bins


def _group_by_length(lengths: Sequence[float], count: int) -> list[list[int]]:
    """Make `count` groups, of which the costliest has as few padded tokens as is possible.

    Some best grouping consists of neighbours in the order of length. So this cuts that order, and bisects
    for the lowest limit on a group's cost at which `count` groups hold all the samples.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)

    def cuts(limit: float) -> list[int]:
        """Each group takes what fits, but at least one sample, and leaves one for each later group."""
        ends = [0]
        for later in reversed(range(count)):
            longest, most = lengths[order[ends[-1]]], len(order) - ends[-1] - later
            ends.append(ends[-1] + (most if longest * most <= limit else max(1, int(limit // longest))))
        return ends

    low, high = 0.0, float(len(order) * lengths[order[0]])
    resolution = _PRECISION * high / len(order)
    while high - low > resolution:
        middle = (low + high) / 2
        low, high = (low, middle) if cuts(middle)[-1] == len(order) else (middle, high)
    ends = cuts(high)
    return [order[ends[number] : ends[number + 1]] for number in range(count)]
