"""Every wait for a peer goes through the watchdog, which ends it with a named cause if it cannot end well."""

from gradhooks.watchdog.monitor import Watchdog, report

__all__ = ["Watchdog", "report"]
