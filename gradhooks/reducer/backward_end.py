"""Find the true end of a backward pass, and tell a real backward from `autograd.grad`."""

import weakref
from collections.abc import Callable

from torch.autograd.graph import Node

from gradhooks._torch.autograd import current_node, is_accumulator, queue_callback, walk, will_accumulate
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.op_nodes import running_backward


def at_end_of_backward(on_end: Callable[[], None], on_raise: Callable[[], None]) -> None:
    """From inside a backward, arrange for one of these to run when the outermost backward is over.

    `on_raise` runs while the exception leaves the engine, before any `except` clause sees it.
    """
    queue_callback(_Callback(on_end, on_raise))


class _Endings(dict[str, tuple[Callable[[], None], Callable[[], None]]]):
    def end_next(self) -> None:
        self.pop(min(self))[0]()

    def abort_next(self) -> None:
        self.pop(min(self))[1]()


_endings: weakref.WeakValueDictionary[int, _Endings] = weakref.WeakValueDictionary()


def end_in_order(name: str, on_end: Callable[[], None], on_raise: Callable[[], None]) -> None:
    """From an end callback: like `at_end_of_backward`, but those of one backward run in order of `name`."""
    endings = _endings.setdefault(running_backward(), _Endings())
    endings[name] = on_end, on_raise
    at_end_of_backward(endings.end_next, endings.abort_next)


class _Callback:
    def __init__(self, on_end: Callable[[], None], on_raise: Callable[[], None]) -> None:
        self._on_end = on_end
        # The engine holds the only reference to this object, and drops it uncalled if backward raises.
        self._dropped = weakref.finalize(self, on_raise)
        self._dropped.atexit = False

    @hidden_from_dynamo
    def __call__(self) -> None:
        outer = current_node()
        if outer is None:
            self._dropped.detach()
            self._on_end()
            return

        # Reentrant checkpointing ran this backward from inside a node of another. Move out to that one.
        def queue_again(*_: object) -> None:
            handle.remove()
            queue_callback(self)

        handle = outer.register_hook(queue_again)


def accumulates_below(node: Node) -> bool:
    """Whether the running backward adds to the nearest leaf's `.grad`, which `autograd.grad` never does."""
    leaf = next(filter(is_accumulator, walk([node])), None)
    return leaf is not None and will_accumulate(leaf)
