"""What a server cannot learn of a sealed model, by lying about workflows or by guessing."""

from unittest.mock import patch

import numpy as np
from msgspec import structs

from ccwf.controllers import FedAvg, Swarm
from ccwf.workflow.hub import Hub
from ccwf.workflow.protocol import View
from tests.support.federation import SITES, run_job


def test_a_site_that_is_told_another_workflow_for_the_view_gets_no_checkpoint():
    """It lies with a later workflow, since a site refuses by itself one that it has seen end."""
    send, misled = Hub._send, []

    def two_faced(hub, site, message):
        closes_swarm = isinstance(message, View) and message.workflow == 0 and message.closing
        if closes_swarm and site in SITES and site not in message.last.holders:
            misled.append(site)
            message = structs.replace(message, workflow=1)
        send(hub, site, message)

    with patch.object(Hub, "_send", two_faced):
        outcome = run_job(Swarm(), FedAvg())
    assert "different workflows for one view" in outcome.error["message"]
    assert outcome.files[misled[0]] == {}


def test_the_same_checkpoint_never_has_the_same_digest():
    """So the server cannot compute the digest of a model that it has guessed, even by running the job itself."""
    ledgers = []

    async def story(federation):
        await federation.until(lambda: federation.over)
        ledgers.append(federation.ledger)

    first, second = (run_job(Swarm(), story=story) for _ in range(2))
    np.testing.assert_array_equal(first.model()["w"], second.model()["w"])
    assert ledgers[0].last.digest != ledgers[1].last.digest
