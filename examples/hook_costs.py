"""Measure what spans, op hooks and the prediction of gradient order cost on this machine."""

import timeit
from statistics import median

import torch
from torch import nn

import gradhooks

NAMES = {
    "trace": gradhooks.trace,
    "predict_order": gradhooks.fx.predict_order,
    "layer": nn.Linear(8, 8),
    "deep": nn.Sequential(*(nn.Linear(8, 8) for _ in range(500))),
    "x": torch.ones(4, 8),
}


def show(what: str, statement: str, calls: int) -> None:
    seconds = median(timeit.repeat(statement, number=calls, repeat=9, globals=NAMES)) / calls
    print(f"{seconds * 1e6:10.2f} us  {what}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    show("a span with no tracer", "with trace('a', 1): pass", 100_000)
    with gradhooks.use_hooks(gradhooks.ParamOpHook()):
        show("forward and backward of a small layer, in a block", "layer(x).sum().backward()", 2000)
    show("the same outside a block", "layer(x).sum().backward()", 2000)
    show("predict_order, for 1,000 parameters", "predict_order(deep)", 1)
