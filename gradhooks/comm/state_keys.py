"""The keys under which the ranks of a group publish their shares of optimizer state."""

from collections import Counter


class StateKeys:
    """Every rank counts the group's sharded steps and loads alike, so they agree on keys with no message."""

    def __init__(self) -> None:
        self._steps = self._wrappings = 0
        self._loads: Counter[int] = Counter()  # by layout, since the last step or the last new wrapper

    def model_wrapped(self) -> None:
        """Loads count from 0 again, in case only some ranks loaded an earlier model's state."""
        self._wrappings += 1
        self._loads.clear()

    def step_ended(self) -> None:
        self._steps += 1
        self._loads.clear()

    def after_step(self, what: str) -> str:
        """The key of `what` as the latest step left it."""
        return f"{what} after step {self._steps}"

    def captured_state(self) -> str:
        """The key of the state that the running step writes, if a CUDA graph is capturing that step."""
        return f"state captured in step {self._steps + 1}"

    def new_load(self, layout: int) -> str:
        """Count a load of state that is divided in that layout, and return its key."""
        self._loads[layout] += 1
        return self.after_step(f"load {self._loads[layout]} of {layout}, wrapping {self._wrappings},")
