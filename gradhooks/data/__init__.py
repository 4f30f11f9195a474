"""Samplers that give the same result on any number of ranks. docs/data.md has the loop."""

from gradhooks.data.batch_sampler import BatchSampler
from gradhooks.data.eval_sampler import EvalSampler

__all__ = ["BatchSampler", "EvalSampler"]
