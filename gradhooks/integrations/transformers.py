"""Hugging Face Transformers' Trainer with gradhooks in DDP's place."""

from typing import Any

import transformers

from gradhooks.config import load
from gradhooks.integrations import ConfigSource
from gradhooks.integrations.accelerate import require_data_parallel
from gradhooks.integrations.replace_ddp import replace_ddp


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that trains through `gradhooks.DataParallel`.

    It also mixes into other trainers: `class Mine(Trainer, transformers.Seq2SeqTrainer)`.
    """

    def __init__(self, *args: Any, gradhooks_config: ConfigSource = None, **kwargs: Any) -> None:
        load(gradhooks_config)  # a mistake is reported now, and even where one rank needs no wrapper
        super().__init__(*args, **kwargs)
        require_data_parallel(self.accelerator)
        self.gradhooks_config = gradhooks_config

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with replace_ddp(self.gradhooks_config):
            return super().train(*args, **kwargs)
