"""When to measure and when to plan: measurements in, plans out. Nothing here imports torch."""
