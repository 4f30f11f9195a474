import sys

import pytest

from gradhooks import cli


@pytest.fixture
def command(monkeypatch, capsys):
    """`command(*arguments)` runs `gradhooks report`, and returns its exit code, output and errors."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradhooks", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return command
