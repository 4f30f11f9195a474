"""Trains the demo once with each codec, from the same weights on the same data, and plots the losses.

Usage: python benchmarks/codec_curves.py [--steps N] [--out docs/codec_curves.png]. Needs matplotlib.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile

import matplotlib.pyplot as plt

CODECS = ("none", "bf16", "fp16", "int8", "powersgd")
Curve = dict[int, float]


def train(codec: str, steps: int) -> Curve:
    """The loss that the demo prints: rank 0's mean over the steps since its last line."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "gradhooks",
            "run",
            "--launcher",
            "torchrun",
            "--nproc-per-node",
            "2",
        ]
        # A fixed strategy, since the buckets that `auto` picks decide int8's blocks and vary with timing.
        command += [
            "--set",
            f"codec.name={codec}",
            "--set",
            "strategy.name=size",
            "--out",
            os.path.join(folder, "run"),
        ]
        command += ["-m", "gradhooks.demo.train", "--steps", str(steps)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)/\d+ +loss (\S+)", output)}


def plot(curves: dict[str, Curve], path: str) -> None:
    figure, (losses, gaps) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    exact = curves["none"]
    losses.plot(list(exact), list(exact.values()), color="black", linewidth=3.5, label="exact")
    gaps.axhline(0, color="black", linewidth=1)
    for (codec, curve), style in zip(list(curves.items())[1:], ("-", "--", ":", "-."), strict=True):
        losses.plot(list(curve), list(curve.values()), style, label=codec)
        gaps.plot(list(curve), [loss - exact[step] for step, loss in curve.items()], style)
    losses.set(xlabel="step", ylabel="training loss", title="The demo on 2 ranks")
    gaps.set(xlabel="step", ylabel="loss minus the exact run's", title="Distance from exact")
    losses.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", default="docs/codec_curves.png")
    options = parser.parse_args()
    curves = {}
    for codec in CODECS:
        curves[codec] = train(codec, options.steps)
        print(f"{codec:9} final loss {curves[codec][options.steps]:.3f}", flush=True)
    plot(curves, options.out)


if __name__ == "__main__":
    main()
