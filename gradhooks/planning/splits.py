"""Which embeddings to send as rows: only those for which the cost model says that the step ends sooner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradhooks.config.schema import Config, StrategyConfig
from gradhooks.strategies import Link, ParameterInfo, make_plan
from gradhooks.strategies.cost import step_cost

_CALLS_PER_TABLE = 4  # two gathers, and about as much host time again to take the rows and to add them up


class TableUse(NamedTuple):
    """How backward feeds a large embedding."""

    row_bytes: float  # of the rows that one rank's lookups touch
    dense_ready_ms: float | None  # when a tied table's dense part is ready


def may_split(config: Config) -> bool:
    return config.strategy.name == "auto" and config.strategy.split_embeddings and config.codec.name == "none"


def choose_splits(
    parameters: Sequence[ParameterInfo], tables: Mapping[str, TableUse], link: Link, walk_ms: float = 0.0
) -> list[ParameterInfo]:
    """`parameters`, with the tables that pay marked as split. Any split costs a forward `walk_ms`."""
    end_ms = max((parameter.ready_ms or 0.0 for parameter in parameters), default=0.0)
    chosen, sizes = list(parameters), {parameter.name: parameter.nbytes for parameter in parameters}
    # A gather sends each byte to ranks - 1 peers, which is ranks / 2 times what an all-reduce does.
    worthy = [name for name, use in tables.items() if use.row_bytes * link.ranks <= sizes[name]]
    best, rows_ms = _cost(chosen, link, end_ms) if worthy else 0.0, 0.0
    for name in sorted(worthy, key=sizes.__getitem__, reverse=True):
        use, candidate = tables[name], _with_split(chosen, name, tables[name].dense_ready_ms)
        own_ms = link.latency_ms + link.time(round(use.row_bytes * link.ranks / 2))
        own_ms += _CALLS_PER_TABLE * link.host_ms
        # The walk is charged only at the end, since several small tables may pay for it together.
        if (cost := _cost(candidate, link, end_ms) + rows_ms + own_ms) < best:
            chosen, best, rows_ms = candidate, cost, rows_ms + own_ms
    return chosen if rows_ms and best + walk_ms < _cost(parameters, link, end_ms) else list(parameters)


def _with_split(
    parameters: Sequence[ParameterInfo], name: str, dense_ready_ms: float | None
) -> list[ParameterInfo]:
    table = next(parameter for parameter in parameters if parameter.name == name)
    others = [parameter for parameter in parameters if parameter is not table]
    if dense_ready_ms is None:
        return [*others, replace(table, split="rows")]
    later = (index for index, other in enumerate(others) if (other.ready_ms or 0.0) > dense_ready_ms)
    others.insert(next(later, len(others)), replace(table, split="tied", ready_ms=dense_ready_ms))
    return others


def _cost(parameters: Sequence[ParameterInfo], link: Link, end_ms: float) -> float:
    ready = {parameter.name: parameter.ready_ms or 0.0 for parameter in parameters}
    sent = [
        bucket for bucket in make_plan(StrategyConfig(), parameters, link).buckets if bucket.split != "rows"
    ]
    queue = [(max(map(ready.__getitem__, bucket.names)), bucket.nbytes) for bucket in sent]
    return max(step_cost(queue, link), end_ms + link.host_ms * len(queue))
