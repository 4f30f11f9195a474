"""`DataParallel`, and the parts that let it pass for DistributedDataParallel."""

from gradhooks.parallel.wrapper import DataParallel, ReducedBucket

__all__ = ["DataParallel", "ReducedBucket"]
