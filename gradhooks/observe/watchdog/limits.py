"""The wrappers of one process group share a watchdog, and so its time limits."""

import dataclasses
from collections.abc import Sequence

from gradhooks.config.schema import WatchdogConfig
from gradhooks.config.values import format_duration

_LIMITS = "warn_after", "abort_after"


def shared_limits(configs: Sequence[WatchdogConfig]) -> WatchdogConfig:
    """Each limit is that of the newest wrapper that does not leave it at its default."""
    warn, abort = ([getattr(WatchdogConfig, name), *_given(configs, name)][-1] for name in _LIMITS)
    return dataclasses.replace(configs[-1], warn_after=warn, abort_after=abort)


def describe_conflict(configs: Sequence[WatchdogConfig]) -> str | None:
    """What `shared_limits` has to drop, if anything."""
    dropped = [
        f"watchdog.{name} is {format_duration(given[-1])} for all of them, and not {format_duration(other)}"
        for name in _LIMITS
        for given in [_given(configs, name)]
        for other in dict.fromkeys(given)
        if other != given[-1]
    ]
    return (
        f"the wrappers of one process group share a watchdog, so {'; '.join(dropped)}." if dropped else None
    )


def _given(configs: Sequence[WatchdogConfig], name: str) -> list[float]:
    return [value for each in configs if (value := getattr(each, name)) != getattr(WatchdogConfig, name)]
