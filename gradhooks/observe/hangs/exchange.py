"""While this rank stands still, tell the peers where it is. One waiting rank reads what all have said.

The store may be frozen with its host, so a thread of its own talks to it.
"""

import json
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from gradhooks.observe.hangs.explanation import explain
from gradhooks.observe.hangs.standstill import Position


class Exchange:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.mine: Position | None = None
        self._rank, self._world = group.rank(), group.size()
        self._period = max(0.2, self._world / 500)  # keeps the store's load flat in a large job
        self._patience = 1 + 4 * self._period
        self._peers: dict[int, Position] | None = None  # those that are alive, once this rank has read them
        self._asked_at: float | None = None
        self._answered_at = time.monotonic()  # by the store
        self._claim_seen: tuple[object, float] = None, 0.0
        self._closed = threading.Event()
        store = dist.PrefixStore("gradhooks-hangs", group.get_group_store())
        self._thread = threading.Thread(target=self._talk, args=(store,), name="gradhooks-hang", daemon=True)
        self._thread.start()

    def explanation(self, waited: float) -> tuple[str, list[int]] | None:
        """The warning and the ranks at fault. It is None until they are known, or if a peer gives them."""
        assert self.mine is not None
        now = time.monotonic()
        self._asked_at = self._asked_at or now
        is_store_silent = now - max(self._answered_at, self._asked_at) > 2 * self._patience
        if self._peers is None and not is_store_silent:
            return None
        positions = (self._peers or {}) | {self._rank: self.mine}
        return explain(self._rank, self._world, waited, positions, is_store_silent=self._peers is None)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(self._period)

    def _talk(self, shared: Any) -> None:
        with suppress(RuntimeError):  # the store has gone, which the explanation says
            store, published, is_reporter = shared.clone(), None, False
            while not self._closed.wait(self._period):
                if (mine := self.mine) is None:
                    continue
                if mine != published:
                    store.set(f"position/{self._rank}", json.dumps(published := mine))
                store.add(f"beat/{self._rank}", 1)
                self._answered_at = time.monotonic()
                if self._asked_at is not None and not is_reporter:
                    is_reporter = self._claim(store)
                    if is_reporter:
                        self._peers = self._collect(store)
            if is_reporter:
                store.delete_key("reporter")

    def _claim(self, store: Any) -> bool:
        """Become the rank that reports. A claim whose rank has stopped beating is from before a restart."""
        mine = str(self._rank)
        holder = store.compare_set("reporter", "", mine).decode()
        claim, now = (holder, store.add(f"beat/{holder}", 0)), time.monotonic()
        if claim != self._claim_seen[0]:
            self._claim_seen = claim, now
        elif now - self._claim_seen[1] > 3 * self._patience:
            holder = store.compare_set("reporter", holder, mine).decode()
        return bool(holder == mine)

    def _collect(self, store: Any) -> dict[int, Position]:
        """The store also holds positions from earlier waits. So only ranks whose beat goes on count."""
        earlier, alive = self._beats(store), list[int]()
        deadline = time.monotonic() + self._patience
        while len(alive) < self._world - 1 and time.monotonic() < deadline:
            self._closed.wait(self._period)
            alive = [rank for rank, beat in self._beats(store).items() if beat != earlier[rank]]
            self._answered_at = time.monotonic()
        rows = store.multi_get([f"position/{rank}" for rank in alive]) if alive else []
        return {rank: Position(*json.loads(row)) for rank, row in zip(alive, rows, strict=True)}

    def _beats(self, store: Any) -> dict[int, int]:
        return {rank: store.add(f"beat/{rank}", 0) for rank in range(self._world) if rank != self._rank}
