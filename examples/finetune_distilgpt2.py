"""A Trainer script that knows nothing of gradhooks. It fine-tunes distilgpt2 on Python's own source code.

gradhooks run --nproc-per-node 2 --replace-ddp examples/finetune_distilgpt2.py
"""

import argparse
import inspect
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "distilbert/distilgpt2"


def finetune(steps: int, length: int, save: str | None = None, resume: str | None = None) -> list[float]:
    """The loss of each step, as a mean over ranks. With `save`, every other step leaves a checkpoint."""
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(inspect.getsource(argparse), return_tensors="pt", verbose=False).input_ids[0]
    data = [{"input_ids": piece, "labels": piece} for piece in tokens.unfold(0, length, length)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            save or folder,
            use_cpu=not torch.cuda.is_available(),
            max_steps=steps,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            logging_steps=1,
            save_strategy="steps" if save else "no",
            save_steps=2,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(MODEL), arguments, train_dataset=data)
        trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in each example")
    parser.add_argument("--save", help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    print("losses:", finetune(**vars(parser.parse_args())))
