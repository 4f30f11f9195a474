from tests.launch.conftest import start, work  # noqa: F401
