"""Send our figures to the logger that a Trainer or Lightning job already has, such as TensorBoard."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from gradhooks._torch.patches import Patch, patch
from gradhooks.telemetry.stats import Stats

_LOGGED = (
    *("step_ms", "input_ms", "forward_ms", "backward_ms", "exposed_ms", "optimizer_ms"),
    *("grad_norm", "own_grad_norm", "memory_bytes"),
)
_CONNECTORS = [
    f"{package}.trainer.connectors.logger_connector.logger_connector"
    for package in ("lightning.pytorch", "pytorch_lightning")
]

source: Callable[[], Any] = lambda: None  # noqa: E731
"""A weak reference to the log whose model has most recently finished a backward."""


def stats() -> dict[str, float]:
    """The figures of `model.stats()`, for code that cannot reach the wrapper, and for a watched job.

    They are of the model that has most recently finished a backward, and are all 0 before that.
    """
    log = source()
    return Stats().figures() if log is None else log.stats()


@patch("loggers of Trainer and Lightning")
def framework_loggers(changes: Patch) -> None:
    """`reach_frameworks` adds the changes, once the script has imported a framework."""


def reach_frameworks() -> None:
    """The caller must hold `framework_loggers`."""
    if trainer := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
        framework_loggers.wrap(trainer, "log", _adding_to_logs)
    for name in _CONNECTORS:
        connector = getattr(sys.modules.get(name), "_LoggerConnector", None)
        if hasattr(connector, "update_train_step_metrics") and hasattr(connector, "should_update_logs"):
            framework_loggers.wrap(connector, "update_train_step_metrics", _logging_after_a_step)


def _figures() -> dict[str, float]:
    log = source()
    figures = log.stats() if log is not None and log.reaches_loggers else {}
    return {f"gradhooks/{key}": figures[key] for key in _LOGGED if figures.get(key)}


def _adding_to_logs(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def log(trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:  # or else these are the logs of an evaluation, or the summary
            logs.update(_figures())
        return original(trainer, logs, *args, **kwargs)

    return log


def _logging_after_a_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def update_train_step_metrics(connector: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, result = connector.trainer, original(connector, *args, **kwargs)
        is_accumulating = (
            trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()
        )
        if connector.should_update_logs and not is_accumulating:
            connector.log_metrics(_figures())
        return result

    return update_train_step_metrics
