"""Transformers: import `Trainer` from gradhooks, and change nothing else.

torchrun --standalone --nproc-per-node 2 examples/with_trainer.py
"""

import tempfile
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from gradhooks.integrations.transformers import Trainer


def ingredients(output_dir: str) -> dict[str, Any]:
    torch.manual_seed(0)
    shape = GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    counting = (torch.arange(16) + torch.randint(240, (128, 1))).unbind()
    arguments = TrainingArguments(
        output_dir,
        use_cpu=not torch.cuda.is_available(),
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        optim="sgd",
        learning_rate=0.5,
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    return {"model": GPT2LMHeadModel(shape), "args": arguments, "train_dataset": data}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(**ingredients(folder), gradhooks_config={"strategy": {"name": "layer"}})
        trainer.train()
