"""`gradhooks selftest`: check gradients, streams and bandwidth on this machine or a cluster."""

import os
import tempfile
from typing import Annotated

import typer
from typer import Option

from gradhooks.errors import GradhooksError


def selftest(
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="A running Ray cluster (or auto).", show_default="this machine"),
    ] = None,
    nnodes: Annotated[int, Option(metavar="N", help="Nodes of the cluster.")] = 1,
    nproc_per_node: Annotated[
        int | None,
        Option(
            metavar="N", help="Ranks on each node.", show_default="one for each local GPU; 2 in all at least"
        ),
    ] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="Where the ranks compute.")] = "auto",
    env: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Give the ranks a variable. Repeatable.")
    ] = None,
    wait: Annotated[float, Option(metavar="SECONDS", help="How long to wait for room on a cluster.")] = 30,
) -> None:
    """Test gradhooks on this machine or a cluster, and measure the bandwidth between its ranks."""
    from gradhooks import launch
    from gradhooks.launch.environment import local_gpus

    device = device.lower()
    gpus = len(local_gpus(os.environ)) if address is None and device != "cpu" else 0
    if address is None and nnodes != 1:
        raise GradhooksError("--nnodes needs the --address of a Ray cluster")
    if address is None and device == "cuda" and not gpus:
        raise GradhooksError("--device cuda: nvidia-smi shows no GPU on this machine")
    if nproc_per_node is None:
        nproc_per_node = max(gpus, 2 if nnodes == 1 else 1)
    if nnodes == nproc_per_node == 1:
        raise GradhooksError("the self-test needs at least 2 ranks")
    with tempfile.TemporaryDirectory(prefix="gradhooks-selftest-") as scratch:
        result = launch.run(
            "gradhooks.selftest",
            [device],
            module=True,
            launcher="ray" if address else "torchrun",
            address=address,
            nnodes=nnodes,
            nproc_per_node=nproc_per_node,
            device="auto" if gpus and device == "cuda" else device,  # local ranks may share a GPU
            env=_variables(env or []),
            wait=wait,
            working_dir=tempfile.mkdtemp(dir=scratch),  # empty: the nodes need no files
            out=os.path.join(scratch, "run"),
            report=False,
        )
    raise typer.Exit(result.exit_code)


def _variables(entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise GradhooksError(f"--env takes NAME=VALUE, not {entry!r}")
    return dict(entry.split("=", 1) for entry in entries)
