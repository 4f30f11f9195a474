"""Callbacks around every op that takes a parameter, in forward and in backward."""

from gradhooks.op_hooks.hook import ParamOpHook, current_op
from gradhooks.op_hooks.mode import use_hooks

__all__ = ["ParamOpHook", "current_op", "use_hooks"]
