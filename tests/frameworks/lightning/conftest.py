from tests.executors.conftest import site  # noqa: F401
