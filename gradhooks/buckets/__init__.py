"""Where gradients live: a layout that never changes, the buffer that follows it, and one pass over that."""
