"""Train on while ranks leave and join, with no restart. docs/elastic.md has the loop."""

from gradhooks.data import BatchSampler
from gradhooks.elastic.loop import run

__all__ = ["BatchSampler", "run"]
