"""The user's own optimizer, sharded and with float32 masters. Start at `intercept.py`."""
