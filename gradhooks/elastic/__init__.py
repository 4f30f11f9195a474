"""Train on while ranks leave and join, with no restart. docs/elastic.md has the loop."""

from gradhooks.elastic.loop import run
from gradhooks.elastic.sampler import BatchSampler

__all__ = ["BatchSampler", "run"]
