"""`DataParallel`, and the parts that let it pass for DistributedDataParallel."""

from gradhooks.parallel.state import ReducedBucket
from gradhooks.parallel.wrapper import DataParallel

__all__ = ["DataParallel", "ReducedBucket"]
