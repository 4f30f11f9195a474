"""A small transformer that learns to write Python, byte by byte. `gradhooks demo` trains it."""
