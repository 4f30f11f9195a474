"""The plans that `auto` offers for a trial. It chooses edges, splits and the compact hop together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from gradhooks.config.schema import Config, StrategyConfig
from gradhooks.planning.compaction import Guess, mark_compact
from gradhooks.strategies import Link, ParameterInfo, make_plan
from gradhooks.strategies.cost import gather_bytes, step_cost, wire_bytes

_CALLS_PER_TABLE = 4  # two gathers, and about as much host time again to take the rows and to add them up
_COMPACT_CALLS = 3  # a compact bucket costs the host about as much as this many plain ones
# What narrowing, checking and adding up take from backward, on a fast GPU and on a fast core. If they take
# longer, the trial shows that.
_CPU_MS_PER_BYTE, _GPU_MS_PER_BYTE = 0.4e-6, 1.5e-9
_WORTH_A_WAIT = 0.01  # of backward. For less, the host is not made to wait for its device


class TableUse(NamedTuple):
    """How backward feeds a large embedding."""

    row_bytes: float  # of the rows that one rank's lookups touch
    dense_ready_ms: float | None  # when a tied table's dense part is ready
    dense_compact: str | None = None  # the 16-bit dtype that holds that part


class Choice(NamedTuple):
    """Parameters that are marked as split or compact, and the link to choose their edges for."""

    parameters: list[ParameterInfo]
    link: Link
    cost_ms: float = 0.0  # it is worked out only where there is a rival


def may_split(config: Config) -> bool:
    return config.strategy.name == "auto" and config.strategy.split_embeddings and config.codec.name == "none"


def compact_ms(nbytes: int, device: str) -> float:
    """What the compact hop's own arithmetic takes from backward."""
    return nbytes * (_CPU_MS_PER_BYTE if device == "cpu" else _GPU_MS_PER_BYTE)


def choose(
    parameters: Sequence[ParameterInfo],
    tables: Mapping[str, TableUse],
    guessed: Guess | None,
    link: Link,
    walk_ms: float = 0.0,
) -> list[Choice]:
    """The best with the compact hop, if the cost model prefers that, and then the best without.

    Of a tied table, `guessed` describes only the dense part.
    """
    if guessed is None or not guessed.names:
        return [
            choose_splits(parameters, tables, link, walk_ms) if tables else Choice(list(parameters), link)
        ]
    plain = choose_splits(parameters, tables, link, walk_ms)
    tied = {name for name, use in tables.items() if use.dense_ready_ms is not None} & guessed.names
    whole = guessed._replace(names=guessed.names - tied)
    marked = mark_compact(parameters, whole, link)
    uses = {
        name: use._replace(dense_compact=guessed.dtype if name in tied else None)
        for name, use in tables.items()
    }
    compact = choose_splits(marked, uses, replace(link, host_ms=link.host_ms * _COMPACT_CALLS), walk_ms)
    repaired = guessed.repaired_bytes(compact.parameters)
    cost_ms = compact.cost_ms + (link.time(repaired) if repaired else 0.0)
    pays = any(p.compact for p in compact.parameters) and cost_ms < (1 - _WORTH_A_WAIT) * plain.cost_ms
    return [compact, plain] if pays else [plain]


def choose_splits(
    parameters: Sequence[ParameterInfo], tables: Mapping[str, TableUse], link: Link, walk_ms: float = 0.0
) -> Choice:
    """Split the tables for which the step then ends sooner. Any split costs a forward `walk_ms`."""
    end_ms = max((parameter.ready_ms or 0.0 for parameter in parameters), default=0.0)
    best = whole = Choice(list(parameters), link, _cost(parameters, link, end_ms))
    sizes, rows_ms = {parameter.name: parameter.nbytes for parameter in parameters}, 0.0
    for name in sorted(tables, key=sizes.__getitem__, reverse=True):
        candidate = _with_split(best.parameters, name, tables[name])
        own_ms = link.latency_ms + link.time(
            round(gather_bytes(tables[name].row_bytes, link.ranks, link.scatters))
        )
        own_ms += _CALLS_PER_TABLE * link.host_ms
        if (cost := _cost(candidate, link, end_ms) + rows_ms + own_ms) < best.cost_ms:
            best, rows_ms = Choice(candidate, link, cost), rows_ms + own_ms
    # The walk is charged only now, since several small tables may pay for it together.
    return best._replace(cost_ms=best.cost_ms + walk_ms) if best.cost_ms + walk_ms < whole.cost_ms else whole


def _with_split(parameters: Sequence[ParameterInfo], name: str, use: TableUse) -> list[ParameterInfo]:
    table = next(parameter for parameter in parameters if parameter.name == name)
    others = [parameter for parameter in parameters if parameter is not table]
    if use.dense_ready_ms is None:
        return [*others, replace(table, split="rows", compact=None)]
    later = (index for index, other in enumerate(others) if (other.ready_ms or 0.0) > use.dense_ready_ms)
    dense = replace(table, split="tied", ready_ms=use.dense_ready_ms, compact=use.dense_compact)
    others.insert(next(later, len(others)), dense)
    return others


def _cost(parameters: Sequence[ParameterInfo], link: Link, end_ms: float) -> float:
    by_name = {parameter.name: parameter for parameter in parameters}
    sent = [b for b in make_plan(StrategyConfig(), parameters, link).buckets if b.split != "rows"]
    delays = list(
        accumulate(compact_ms(b.nbytes, by_name[b.names[0]].device) if b.compact else 0.0 for b in sent)
    )
    queue = [
        (
            max(by_name[name].ready_ms or 0.0 for name in b.names) + delay,
            wire_bytes(b.nbytes, b.compact, link.ranks, link.scatters),
        )
        for b, delay in zip(sent, delays, strict=True)
    ]
    return max(step_cost(queue, link), end_ms + sum(delays[-1:]) + link.host_ms * len(queue))
