"""With `optimizer.shard`, backward reduce-scatters each bucket, and leaves each rank only its share of the mean."""
