"""The `gradhooks` command. Each module here holds one subcommand and imports heavy packages only when run."""

import sys

import typer

from gradhooks.errors import GradhooksError

app = typer.Typer(
    help="Data-parallel PyTorch training: launch a job, measure it, and see why it is slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="gradhooks")
    except GradhooksError as error:
        print(f"gradhooks: {error}", file=sys.stderr)
        sys.exit(2)
