"""The hooks that users register on gradients and buckets. docs/hooks.md gives their order."""
