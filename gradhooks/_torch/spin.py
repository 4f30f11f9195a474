"""Keep a CUDA stream busy."""

import torch


def spin(cycles: int) -> None:
    """Queue a kernel on the current stream that does nothing for this many of the GPU's clock cycles."""
    torch.cuda._sleep(cycles)
