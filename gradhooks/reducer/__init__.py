"""One backward pass, from each parameter's hook to its `.grad`. docs/architecture.md gives the way."""
