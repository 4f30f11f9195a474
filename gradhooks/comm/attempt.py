"""A name for this start of the job, which all its ranks share and no earlier start had.

torchrun's store outlives a restart, and still holds the addresses of the ranks that died. Its restart count
cannot tell the starts apart, because each node's agent counts only the failures that it saw itself.
"""

import time
import uuid
from typing import Any

import torch.distributed as dist

from gradhooks.errors import GradhooksError, name_ranks


def agree_on_name(store: Any, rank: int, world: int) -> str:
    """Collective. Each rank leaves a new return address, and rank 0 sends the name there."""
    store, fresh = dist.PrefixStore("gradhooks/naming", store), uuid.uuid4().hex
    if rank == 0:
        _hand_out(store, fresh, world)
        return fresh
    store.set(f"address/{rank}", fresh)
    name = store.get(f"reply/{fresh}").decode()
    store.append(f"told/{name}", f" {rank}")
    return name


def _hand_out(store: Any, name: str, world: int) -> None:
    """An address may be a dead rank's, so each is read again until its rank has answered."""
    waiting, deadline = list(range(1, world)), time.monotonic() + store.timeout.total_seconds()
    store.set(f"told/{name}", "0")
    while waiting:
        addresses = store.multi_get([f"address/{rank}" for rank in waiting])
        told = set(map(int, store.get(f"told/{name}").split()))
        untold = {rank: address for rank, address in zip(waiting, addresses, strict=True) if rank not in told}
        store.multi_set([f"reply/{address.decode()}" for address in untold.values()], [name] * len(untold))
        if (waiting := list(untold)) and time.monotonic() > deadline:
            raise GradhooksError(f"{name_ranks(waiting)} did not call gradhooks.init() in {store.timeout}")
        time.sleep(0.01 if waiting else 0)
