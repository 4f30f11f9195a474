"""Timing, checks for NaNs, and the search for hangs. It knows nothing of the reducer, so it fits any job."""
