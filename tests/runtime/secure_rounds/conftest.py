import pytest

from tests.support.secure_watch import watching_releases


@pytest.fixture
def released():
    with watching_releases() as seen:
        yield seen
