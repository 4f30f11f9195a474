"""`gradhooks tune`: compare configs in one run of a script, and write the fastest."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

# Everything after the script's name is the script's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}

_TRY = "Compare this, such as 'strategy=size strategy.bucket_size=8MiB', not the usual choices. Repeatable."


def tune(
    script: Annotated[str, Argument(help="A script written for torchrun.", show_default=False)],
    args: Annotated[list[str] | None, Argument(help="The script's own arguments.")] = None,
    ranks: Annotated[
        int, Option("--nproc-per-node", "--ranks", min=1, help="Ranks, all on this machine.")
    ] = 2,
    out: Annotated[Path, Option(metavar="FILE", help="The config to write.")] = Path("tuned.toml"),
    force: Annotated[bool, Option("--force", help="Overwrite that file if it exists.")] = False,
    steps: Annotated[int, Option(min=4, max=100_000, help="Timed steps for each choice.")] = 10,
    lossy: Annotated[bool, Option("--lossy", help="Also try the bf16, fp16 and int8 codecs.")] = False,
    tried: Annotated[list[str] | None, Option("--try", metavar="SETTINGS", help=_TRY)] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="The config to start from.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set one key.")] = None,
    replace_ddp: Annotated[bool, Option("--replace-ddp", help="The script is written for DDP.")] = False,
    module: Annotated[
        bool, Option("--module", "-m", help="The script is a module, as with python -m.")
    ] = False,
) -> None:
    """Compare configs in one run of a training script, and write the fastest."""
    from gradhooks.launch import Job
    from gradhooks.tune import choices, driver

    job = Job(
        script,
        args or (),
        module,
        nproc_per_node=ranks,
        config=config,
        settings=settings or (),
        replace_ddp=replace_ddp,
    )
    driver.tune(job, [*(tried or choices.EXACT), *(choices.LOSSY if lossy else ())], steps, out, force)
