"""The checks behind `gradhooks selftest`. Each rank runs `python -m gradhooks.selftest`."""
