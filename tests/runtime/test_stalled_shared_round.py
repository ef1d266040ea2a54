"""Whom `progress_timeout` names when a shared round stalls, in which all sites wait for each other."""

import asyncio

import pytest

from ccwf.controllers import Swarm
from ccwf.runtime.shards.shared_round import RoundServices
from ccwf.trust.sealing import Lane
from tests.controllers.test_shards import SITES, large
from tests.support.federation import run_job


def stalled(story=None, **arguments):
    return run_job(Swarm(progress_timeout=30, **arguments), sites=SITES, model=large, story=story).error


@pytest.mark.parametrize("bits", [None, 32])
def test_it_names_the_site_whose_computation_hangs(monkeypatch, bits):
    compute = RoundServices.compute

    async def hanging_at_c(services, *arguments):
        if services.messenger.site == "c":
            services = services._replace(offload=lambda *arguments: asyncio.Event().wait())
        return await compute(services, *arguments)

    monkeypatch.setattr(RoundServices, "compute", hanging_at_c)
    error = stalled(bits=bits)
    assert error["message"].endswith("waited for c (averaging)")
    assert error["site"] == "c"


@pytest.mark.parametrize("lanes", [set(Lane), {Lane.RELAY}], ids=["altogether", "for models"])
def test_it_names_the_site_that_is_cut_off_from_its_peers(lanes):
    async def story(federation):
        def is_averaging():
            parts = federation.roles["c"]._parts if "c" in federation.roles else None
            return parts is not None and "averaging" in parts.tracker._doing["transfer"]

        def cut(frame):
            return [] if "c" in (frame.sender, frame.receiver) and frame.lane in lanes else [frame]

        await federation.until(is_averaging)
        federation.network.tamper = cut

    error = stalled(story)
    assert error["message"].endswith("its peers get no answer)")
    assert error["site"] == "c"
