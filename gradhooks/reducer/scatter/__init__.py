"""With `optimizer.shard`, backward reduce-scatters each bucket, and a rank keeps only its share."""
