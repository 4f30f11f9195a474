"""Faster ways for some gradients to reach their mean. The rest of the reducer knows only `FastPaths`.

Each is a hook on a node of the autograd graph, which decides in each backward whether it is safe to act.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from time import perf_counter
from typing import Any

import torch
from torch.autograd.graph import Node

from gradhooks._torch import autograd, products
from gradhooks._torch.autograd import walk
from gradhooks.buckets.layout import Bucket
from gradhooks.buckets.packing import Packer
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Stamp
from gradhooks.config import Config
from gradhooks.reducer.fast_paths.early_product.chunked import ChunkedAllReduce
from gradhooks.reducer.fast_paths.early_product.tap import ProductTap
from gradhooks.reducer.fast_paths.embedding import OwnHook, Table, is_large_table
from gradhooks.reducer.readiness import Readiness

__all__ = ["FastPaths", "OwnHook", "is_large_table"]


class FastPaths:
    def __init__(
        self,
        comm: Communicator,
        config: Config,
        names: Sequence[str],
        parameters: Sequence[torch.Tensor],
        tables: Sequence[int],
        readiness: Readiness,
    ) -> None:
        """`tables` are the numbers of the large embeddings."""
        self._tables = {names[n]: Table(n, parameters[n], comm.world, readiness) for n in tables}
        # One for each table for good, since a graph may be tapped under one plan and run under the next.
        self._chunks = {
            table: ChunkedAllReduce(table.parameter)
            for table in self._tables.values()
            if config.strategy.early_products and table.parameter.is_cpu and table.parameter.is_contiguous()
        }
        self._home: set[int] = set()
        self._walk_ms = 0.0

    def use(self, buckets: Sequence[Bucket], plain: bool) -> dict[Bucket, ChunkedAllReduce]:
        """Follow a new plan. Returns the buckets that need an all-reduce of their own."""
        split = {bucket.numbers[0]: bucket for bucket in buckets if bucket.plan.split}
        self._home = {number for number, bucket in split.items() if bucket.plan.split == "rows"}
        if not plain:  # a codec or a communication hook needs the whole bucket at once
            self._chunks = {}
        for table in self._tables.values():
            table.use(split.get(table.number))
        return {
            split[table.number]: chunks for table, chunks in self._chunks.items() if table.split == "tied"
        }

    def after_forward(self, roots: Collection[Node], observing: bool) -> None:
        """Walk the graph only while a table is split, or while the planner wants to know if one should be."""
        tables = [t for t in self._tables.values() if (observing or t.split) and t.parameter.requires_grad]
        if not tables:
            return
        began = perf_counter()
        fed = {autograd.accumulator(table.parameter): table for table in tables}
        early = any(table in self._chunks and table.split == "tied" for table in tables)
        for node in walk(roots):
            if early:
                self._tap_product(node, fed)
            for position, (child, _) in enumerate(node.next_functions):
                if child in fed:
                    fed[child].tap(node, position, child)
        self._walk_ms += (perf_counter() - began) * 1e3

    def start(self, packer: Packer, clock: Callable[[], Stamp] | None) -> None:
        for table in self._tables.values():
            table.start(packer, clock)

    def stop(self) -> None:
        self._walk_ms = 0.0
        for table in self._tables.values():
            table.start(None, None)

    def row_counts(self) -> list[int]:
        return [table.rows_taken() for table in self._tables.values()]

    def missed(self) -> list[str]:
        return sorted(name for name, table in self._tables.items() if table.was_missed())

    def rows_to_send(self, counts: Sequence[int]) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each table's number, ids and rows, given the most rows that any rank has of each."""
        for table, count in zip(self._tables.values(), counts, strict=True):
            if count:
                yield table.number, *table.rows_to_send(count)

    def is_not_sent(self, number: int) -> bool:
        """Whether this gradient has a slot that no bucket sends."""
        return number in self._home

    def observations(self, device: torch.device) -> tuple[dict[str, Stamp], dict[str, int], float]:
        """For the planner: when each dense part was ready, each table's row bytes, and the walks' ms."""
        tables = {name: table for name, table in self._tables.items() if table.parameter.device == device}
        dense_at = {name: table.dense_at for name, table in tables.items() if table.dense_at is not None}
        return (
            dense_at,
            {name: n for name, table in tables.items() if (n := table.row_bytes())},
            self._walk_ms,
        )

    def _tap_product(self, node: Any, fed: dict[Node, Table]) -> None:
        edge = products.weight_edge(node)
        if edge is not None and (table := fed.get(edge.accumulator)) in self._chunks and table is not None:
            ProductTap(table, self._chunks[table], node, edge)
