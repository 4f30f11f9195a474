import pytest

from tests.launch.jobs import Command


@pytest.fixture
def work(tmp_path):
    """An empty working directory."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def start(work):
    """`start(*words, env=...)` starts a `Command` in `work`, which ends with the test at the latest."""
    commands = []

    def start(*words, cwd=work, **options):
        commands.append(Command(words, cwd, **options))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
