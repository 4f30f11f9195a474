"""Hugging Face Accelerate with gradhooks in DDP's place."""

from typing import Any

import accelerate
from torch import nn

from gradhooks.config import load
from gradhooks.errors import UnsupportedError
from gradhooks.integrations import ConfigSource
from gradhooks.integrations.replace_ddp import replace_ddp


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` whose `prepare` wraps models in `gradhooks.DataParallel`."""

    def __init__(self, *args: Any, gradhooks_config: ConfigSource = None, **kwargs: Any) -> None:
        load(gradhooks_config)  # a mistake is reported now, and even where one rank needs no wrapper
        super().__init__(*args, **kwargs)
        require_data_parallel(self)
        self.gradhooks_config = gradhooks_config

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        with replace_ddp(self.gradhooks_config):
            return super().prepare_model(model, *args, **kwargs)


def require_data_parallel(accelerator: accelerate.Accelerator) -> None:
    """Refuse the set-ups in which Accelerate builds no DDP, where gradhooks would silently go unused."""
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise UnsupportedError(
            f"Accelerate is set up for {kind}, which reduces gradients itself. gradhooks takes the place of "
            "DDP alone: use the framework's own class, or configure plain data parallelism."
        )
