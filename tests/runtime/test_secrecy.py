"""What a server cannot learn of a sealed model, by guessing."""

import numpy as np

from ccwf.controllers import Swarm
from tests.support.federation import run_job


def test_the_same_checkpoint_never_has_the_same_digest():
    """So the server cannot compute the digest of a model that it has guessed, even by running the job itself."""
    ledgers = []

    async def story(federation):
        await federation.until(lambda: federation.over)
        ledgers.append(federation.ledger)

    first, second = (run_job(Swarm(), story=story) for _ in range(2))
    np.testing.assert_array_equal(first.model()["w"], second.model()["w"])
    assert ledgers[0].results["last"].digest != ledgers[1].results["last"].digest
