"""Runs a script written for torchrun, through Ray or through torchrun. This is `gradhooks run`.

from gradhooks import launch

result = launch.run("train.py", ["--epochs", "3"], nproc_per_node=2)
"""

from .events import Failure
from .runner import JobFailedError, Result, Returned, run
from .spec import Job, LaunchError

__all__ = ["Failure", "Job", "JobFailedError", "LaunchError", "Result", "Returned", "run"]
