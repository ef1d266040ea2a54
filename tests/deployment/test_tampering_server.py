"""Real sites against a server that cheats."""

import sys
from functools import partialmethod
from pathlib import Path

import pytest

import ccwf
from ccwf.controllers import Swarm
from ccwf.workflow.hub import Hub
from tests.deployment.cluster import Cluster, Daemon
from tests.deployment.hands import refusals
from tests.deployment.tampering import send_altered
from tests.end_to_end import plain, toy
from tests.end_to_end.harness import COMPLETED, files_in, started, write_job
from tests.support.federation import run_job

SITES = ["north", "south"]
CHEATS = {
    "alter the bundle": "not what the submitter signed",
    "alter the order": "the signature on this order is wrong",
    "sign the order itself": "hub (server) may not submit jobs",
    "turn sealing off": "not those of the signed job",
}
CHEATS_ON_JOB_PROCESSES = {  # which the daemons only pass on, so they need none
    "add a participant": "not those of the signed job",
    "add a reader": "other participants than the signed job allows",
    "swap a card": "given as south's are not its own",
    "pass its own card off": "given as south's are not its own",
    "hold a checkpoint": "a checkpoint at someone who took no part",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("tampering")) as cluster:
        script = Path(__file__).with_name("tampering.py")
        Daemon(cluster.enter_context(started(script, cluster.kits / "hub", program=sys.executable))).says("listens on")
        for site in SITES:  # so that it is the signature that keeps sealing on, and not the policy
            cluster.configure(site, policy={"unsealed": True})
        yield cluster.start(*SITES)


@pytest.fixture(scope="module")
def boss(cluster):
    return cluster.connect()


@pytest.mark.parametrize("cheat", CHEATS)
def test_o11_the_sites_refuse_when_the_server_tries_to(cluster, boss, tmp_path, cheat):
    boss.wait_for_job(job := boss.submit_job(write_job(tmp_path, name=cheat)), timeout=90)
    error = boss.get_job_meta(job)["error"]
    assert error["site"] in SITES
    assert CHEATS[cheat] in error["message"]
    assert not list(cluster.kits.glob(f"*/jobs/{job}/models/*"))


@pytest.mark.parametrize("cheat", CHEATS_ON_JOB_PROCESSES)
def test_o11_the_job_processes_refuse_when_the_server_tries_to(monkeypatch, cheat):
    monkeypatch.setattr(Hub, "_send", partialmethod(send_altered, cheat=cheat))
    outcome = run_job(Swarm(), sites=SITES)
    assert outcome.error["site"] in SITES
    assert CHEATS_ON_JOB_PROCESSES[cheat] in outcome.error["message"]
    assert not any(outcome.files.values())


def test_o11_forged_altered_and_repeated_frames_are_dropped_and_audited(boss, tmp_path):
    folder = write_job(tmp_path, "", [{"use": "swarm", "num_rounds": 2}], {"size": toy.BIG}, name="forge frames")
    job = boss.submit_job(folder)
    assert boss.wait_for_job(job).status == COMPLETED
    initial = toy.initial_model(ccwf.Context(params={"size": toy.BIG}))
    model = boss.download_job_result(job, tmp_path / "out").model()
    plain.assert_same(model, plain.swarm(toy.train, initial, SITES, 2).models[-1])
    assert {(f"a peer of {site}", "send a frame", job) for site in SITES} <= set(refusals(boss))


def test_o11_a_finished_job_is_not_run_again_even_after_the_sites_restart(cluster, boss, tmp_path):
    job = boss.submit_job(write_job(tmp_path))
    assert boss.wait_for_job(job).status == COMPLETED
    cluster.stop(*SITES)
    cluster.start(*SITES)
    before = files_in(cluster.kits / "north" / "jobs" / job)
    boss.abort_job(job)
    list(boss.follow(job, timeout=90))
    assert "no admin has signed a resume" in boss.get_job_meta(job)["error"]["message"]
    assert files_in(cluster.kits / "north" / "jobs" / job) == before
