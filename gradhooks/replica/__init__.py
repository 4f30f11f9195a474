"""What a wrapped module holds on this rank, and whether the ranks agree on it."""
