import pytest

from tests.support.offline import offline_here

collect_ignore = ["apps"]


@pytest.fixture(scope="module", autouse=True)
def _offline():
    with offline_here():
        yield
