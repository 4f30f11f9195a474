"""What carries the gradients of CPU ranks: side threads, shared memory and direct TCP."""
