"""The benchmark: gradhooks beside DDP and a floor that reduces nothing, interleaved in one run."""
