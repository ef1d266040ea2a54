"""A topic on which a `gather` has given up is closed."""

import pytest

import ccwf
from tests.support.federation import run_job


@pytest.mark.parametrize(
    "again", [lambda c: c.gather("t", c.sites, timeout=1), lambda c: c.receive("t", "a")], ids=["gather", "receive"]
)
def test_reading_it_again_is_an_error_and_not_an_empty_answer(again):
    class Client(ccwf.ClientSideController):
        async def run(self):
            for _ in range(2):
                await self.send(self.sites, "t", 1)
            await self.gather("t", self.sites, timeout=1)
            await again(self)

    class Twice(ccwf.ServerSideController):
        client = Client

    assert "the topic 't' was closed by a gather" in run_job(Twice()).error["message"]
