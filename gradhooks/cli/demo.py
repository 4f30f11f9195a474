"""`gradhooks demo`: train a small language model on two ranks through Ray."""

from importlib.util import find_spec
from typing import Annotated

import typer
from typer import Option

# torch's store asks DNS for the name of the loopback address, and warns if it gets no answer.
_OFFLINE = {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def demo(
    out: Annotated[
        str | None, Option(metavar="DIR", help="The run folder.", show_default="under runs/")
    ] = None,
    steps: Annotated[int, Option(metavar="N", min=1, help="Training steps.")] = 150,
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Use two nodes of this Ray cluster, not an embedded one."),
    ] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="A TOML, YAML or JSON config.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set one config key. Repeatable.")
    ] = None,
    kill_rank: Annotated[
        bool, Option("--kill-rank", help="Kill a rank in mid-run, and train on with no restart.")
    ] = False,
) -> None:
    """Train a small language model on two ranks through Ray, and print the report."""
    from gradhooks import launch

    on_cluster = address not in (None, "local")
    has_to_be_ray = on_cluster or kill_rank
    launcher = "ray" if has_to_be_ray or find_spec("ray") else "torchrun"  # the newest Python may have no Ray
    result = launch.run(
        "gradhooks.demo.elastic" if kill_rank else "gradhooks.demo.train",
        ["--steps", str(steps)],
        module=True,
        launcher=launcher,
        address=address or "local",
        nnodes="1:2" if kill_rank else None,
        nproc_per_node=[1, 1] if has_to_be_ray else 2,
        config=config,
        settings=settings or (),
        out=out,
        env={} if on_cluster else _OFFLINE,
        wait=120,  # a cluster that was started a moment ago may still be gathering its nodes
    )
    raise typer.Exit(result.exit_code)
