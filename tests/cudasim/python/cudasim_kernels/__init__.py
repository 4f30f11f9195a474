"""The Python half of the simulator. Importing it puts CPU kernels in place of CUDA's."""

from .controls import break_device, clear_collectives, collectives, communicators, counters
from .install import install
from .library import raise_fault

__all__ = ["break_device", "clear_collectives", "collectives", "communicators", "counters", "raise_fault"]

install()
