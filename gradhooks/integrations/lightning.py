"""Lightning with gradhooks in DDP's place."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from gradhooks.config import load
from gradhooks.integrations import ConfigSource
from gradhooks.integrations.replace_ddp import replace_ddp


class GradhooksStrategy(DDPStrategy):
    """`Trainer(strategy=GradhooksStrategy())`. It takes the arguments of `DDPStrategy` too."""

    def __init__(self, *args: Any, gradhooks_config: ConfigSource = None, **kwargs: Any) -> None:
        load(gradhooks_config)  # a mistake is reported before Lightning starts the other ranks
        super().__init__(*args, **kwargs)
        self.gradhooks_config = gradhooks_config

    def configure_ddp(self) -> None:
        with replace_ddp(self.gradhooks_config):
            super().configure_ddp()
