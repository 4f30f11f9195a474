"""Ray Train with gradhooks in DDP's place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gradhooks import telemetry
from gradhooks.config import load, to_dict
from gradhooks.integrations import ConfigSource

F = TypeVar("F", bound=Callable[..., Any])


def with_gradhooks(train_loop: F, gradhooks_config: ConfigSource = None) -> F:
    """`TorchTrainer(with_gradhooks(train_loop))`: in the loop, `prepare_model` gives a `DataParallel`.

    The config is read here, on the driver, and travels with the loop to workers that lack its file.
    """
    config = to_dict(load(gradhooks_config))

    @functools.wraps(train_loop)  # Ray reads the signature, to see whether the loop takes a config
    def on_worker(*args: Any, **kwargs: Any) -> Any:
        from gradhooks.integrations.replace_ddp import replace_ddp

        try:
            with replace_ddp(config):
                return train_loop(*args, **kwargs)
        finally:
            telemetry.flush_all()  # Ray kills its workers, so exit handlers do not run

    return cast(F, on_worker)
