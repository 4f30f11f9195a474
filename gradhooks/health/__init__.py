"""Is the job well? Heartbeats, the diagnosis of a stall, and drift. It reports; its caller decides."""
