"""Tensors of which each rank holds one share, and which still read as the whole tensor.

With `optimizer.shard`, gradients and optimizer state are such tensors. docs/architecture.md has the design.
"""
