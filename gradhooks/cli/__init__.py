"""The `gradhooks` command. Each module here holds one subcommand and imports heavy packages only when run."""

import io
import sys

import typer

from gradhooks.cli import bench, check, demo, report, run, selftest, tune
from gradhooks.errors import GradhooksError
from gradhooks.text import escaped_lines

app = typer.Typer(
    help="Data-parallel PyTorch training: launch a job, measure it, and see why it is slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _module in (demo, run, report, check, bench, tune, selftest):
    _name = _module.__name__.rpartition(".")[2]
    app.command(_name, context_settings=getattr(_module, "CONTEXT_SETTINGS", None))(getattr(_module, _name))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not fit the encoding of the output
    try:
        app(prog_name="gradhooks")
    except GradhooksError as error:
        print(escaped_lines(f"gradhooks: {error}"), file=sys.stderr)
        sys.exit(2)
