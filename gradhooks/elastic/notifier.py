"""Sleep until there is news in the store. Polling for it would take time from training."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 31 bits


def notify(store: Any, key: str) -> None:
    store.queue_push(key, "news")


class Notifier:
    """Sets `notified` at each `notify` with this key. It waits on a thread and a connection of its own."""

    def __init__(self, store: Any, key: str, notified: threading.Event) -> None:
        self._store, self._key = store, key
        line = store.clone()
        line.set_timeout(_LONGEST_WAIT)
        self._thread = threading.Thread(target=_listen, args=(line, key, notified), name="gradhooks-notifier")
        self._thread.daemon = True
        self._thread.start()

    def close(self) -> None:
        self._store.queue_push(self._key, "")
        self._thread.join(1)


def _listen(line: Any, key: str, notified: threading.Event) -> None:
    with suppress(dist.DistError):  # the owner finds a lost store at its next read
        while True:
            with suppress(dist.DistStoreError):  # a time-out
                if not line.queue_pop(key):
                    return
                notified.set()
