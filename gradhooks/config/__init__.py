"""Configuration: the keys, and how files, mappings and `--set` become a `Config`. Imports no torch."""

from gradhooks.config.keys import ConfigWarning
from gradhooks.config.layers import ENVIRONMENT_VARIABLE, combine, first_difference, load, to_dict
from gradhooks.config.schema import (
    CodecConfig,
    Config,
    OptimizerConfig,
    StrategyConfig,
    TelemetryConfig,
    WatchdogConfig,
)

__all__ = [
    "ENVIRONMENT_VARIABLE",
    "CodecConfig",
    "Config",
    "ConfigWarning",
    "OptimizerConfig",
    "StrategyConfig",
    "TelemetryConfig",
    "WatchdogConfig",
    "combine",
    "first_difference",
    "load",
    "to_dict",
]
