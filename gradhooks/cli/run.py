"""`gradhooks run`: start a script written for torchrun."""

import os
from fnmatch import fnmatchcase
from typing import Annotated

import typer
from typer import Argument, Option

from gradhooks.errors import GradhooksError

# Everything after the script's name is the script's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run(
    script: Annotated[str, Argument(help="A script written for torchrun.", show_default=False)],
    args: Annotated[
        list[str] | None, Argument(help="The script's own arguments.", show_default=False)
    ] = None,
    launcher: Annotated[str, Option(metavar="ray|torchrun", help="What starts the ranks.")] = "ray",
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="A running Ray cluster (or auto), or torchrun's rendezvous."),
    ] = None,
    nnodes: Annotated[
        str | None,
        Option(metavar="N|MIN:MAX", help="Nodes. A range lets them come and go.", show_default="1"),
    ] = None,
    nproc_per_node: Annotated[
        str,
        Option(
            "--nproc-per-node",
            "--nproc_per_node",
            metavar="N|gpu|auto",
            help="Ranks on each node, or a list: 2,1.",
        ),
    ] = "1",
    cpus_per_rank: Annotated[
        int, Option(metavar="N", help="CPUs for each rank, its threads and its data loader's workers.")
    ] = 1,
    max_restarts: Annotated[
        int, Option("--max-restarts", "--max_restarts", metavar="N", help="Restarts after a failure.")
    ] = 0,
    config: Annotated[str | None, Option(metavar="FILE", help="A TOML, YAML or JSON config.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set one config key. Repeatable.")
    ] = None,
    replace_ddp: Annotated[
        bool, Option("--replace-ddp", help="Use gradhooks wherever the script asks for DDP.")
    ] = False,
    watch: Annotated[
        bool, Option(help="Report on stock DDP, FSDP2 and hand-written jobs too, and explain their hangs.")
    ] = True,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The run folder.", show_default="under runs/")
    ] = None,
    env: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=VALUE]", help="Give the ranks a variable, or all that match 'NCCL_*'. Repeatable."
        ),
    ] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="Whether each rank gets a GPU.")] = "auto",
    working_dir: Annotated[
        str | None, Option(metavar="DIR", help="The folder to ship to nodes.", show_default="the script's")
    ] = None,
    wait: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="How long to wait for room on a cluster.",
            show_default="600 where a node may be booting, else 30",
        ),
    ] = None,
    shutdown_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long ranks get to end after a signal, before SIGKILL.")
    ] = 30,
    module: Annotated[
        bool, Option("--module", "-m", help="The script is a module, as with python -m.")
    ] = False,
) -> None:
    """Run a training script through Ray or torchrun, and report on it."""
    from gradhooks import launch

    result = launch.run(
        script,
        args or (),
        module=module,
        launcher=launcher.lower(),
        address=address,
        nnodes=nnodes,
        nproc_per_node=_counts(nproc_per_node),
        max_restarts=max_restarts,
        config=config,
        settings=settings or (),
        replace_ddp=replace_ddp,
        watch=watch,
        out=out,
        env=_variables(env or []),
        device=device.lower(),
        working_dir=working_dir,
        wait=wait,
        shutdown_timeout=shutdown_timeout,
        cpus_per_rank=cpus_per_rank,
    )
    raise typer.Exit(result.exit_code)


def _counts(text: str) -> list[int] | str:
    if text.lower() in ("gpu", "auto"):
        return text.lower()
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        message = (
            f"--nproc-per-node must be a number, gpu, auto, or a number for each node as in 2,1; not {text!r}"
        )
        raise GradhooksError(message) from None


def _variables(entries: list[str]) -> dict[str, str]:
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        found = {name: value} if equals else {k: v for k, v in os.environ.items() if fnmatchcase(k, name)}
        if not found and "*" not in name:
            raise GradhooksError(f"--env {name}: no such variable is set here; give a value, as {name}=VALUE")
        variables.update(found)
    return variables
