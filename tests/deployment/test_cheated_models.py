"""A server that cheats with the requests which have a site make a model from a checkpoint, and hand it over."""

import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.protocol import requests as r
from ccwf.protocol.events import ModelFile
from ccwf.protocol.messages import CheckpointRef
from ccwf.storage.checkpoint_file import CheckpointContents
from ccwf.storage.model_copies import checkpoint_path
from ccwf.storage.model_download import ModelReader, ModelSender
from ccwf.storage.model_writing import write_from_checkpoint
from ccwf.storage.receipts import model_path
from ccwf.tensors.model import model_of
from ccwf.tensors.packed import pack_arrays
from ccwf.tensors.snapshot_file import SnapshotFile
from ccwf.trust.certificates import holder_of
from ccwf.trust.credentials import SERVER
from ccwf.workflow.value_codec import to_bytes
from tests.deployment.cheating import CheatingServer, Lies
from tests.deployment.cluster import Cluster
from tests.deployment.hands import Held
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, files_in, write_job
from tests.support.failing import FIRST_IS_BEST, assert_is_model_of_round, failing_job

SITES = ["north", "south"]
FEDAVG = {"use": "fedavg", "num_rounds": 1}
SWARM = {"use": "swarm", "num_rounds": 2}
OPEN = {"server_aggregation": True}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cheated"), SITES) as cluster:
        for site in SITES:
            cluster.configure(site, policy=OPEN)
        server = cluster.enter_context(CheatingServer(cluster.kits, cluster.port, SITES))
        yield SimpleNamespace(cluster=cluster, server=server, boss=cluster.connect())


@pytest.fixture
def server(deployment):
    yield deployment.server
    deployment.server.lies = Lies()
    deployment.cluster.configure("north", policy=OPEN)


@pytest.fixture
def boss(deployment):
    return deployment.boss


@pytest.fixture(scope="module")
def completed(deployment, tmp_path_factory):
    """`fedavg`, and then a swarm that only `north` keeps the models of. Its `best` is not its `last`."""
    swarm = SWARM | FIRST_IS_BEST | {"result_clients": ["north"]}
    job = deployment.boss.submit_job(write_job(tmp_path_factory.mktemp("completed"), "", [FEDAVG, swarm]))
    assert deployment.boss.wait_for_job(job, PATIENCE).status == COMPLETED
    return job


@pytest.fixture(scope="module")
def failed(deployment, tmp_path_factory):
    """`fedavg`, which commits round 0 and fails in round 1. It has no `best`."""
    folder = failing_job(tmp_path_factory.mktemp("failed"), FEDAVG | {"num_rounds": 2}, fails_in=1)
    job = deployment.boss.submit_job(folder)
    assert deployment.boss.wait_for_job(job, PATIENCE).error
    return job


def ledger_of(server, job):
    return server.do(lambda: server.server.jobs.get(job).ledger)


def models_at(server, site, job):
    return files_in(server.kits / site / "jobs" / job / "models")


def made_up_checkpoint(server, job, workflow=0):
    """One of the server's own, which claims to be later than any other."""
    body, models = to_bytes((model_of(pack_arrays({"w": np.full(toy.SMALL, 666, np.float32)})), {}), "a commit")
    contents = CheckpointContents(workflow, body, bytes(32))
    kept = CheckpointRef(99, 99, b"", (SERVER,))
    checksum = SnapshotFile(contents.encoded(), models).write(checkpoint_path(server.kits / "hub/jobs" / job, kept))
    return structs.replace(kept, digest=contents.digest(checksum))


def test_a_closed_workflows_model_is_not_replaced_by_another_of_its_commits(server, completed):
    before = models_at(server, "north", completed)
    with pytest.raises(ccwf.Error, match="has closed"):
        server.ask("north", r.SaveModel(completed, "best", ledger_of(server, completed).results["last"]))
    assert models_at(server, "north", completed) == before


def test_a_swarms_model_is_not_replaced_by_one_that_the_server_makes_up_for_the_fedavg_before(server, completed):
    before = models_at(server, "north", completed)
    with pytest.raises(ccwf.Error, match="has closed"):
        server.ask("north", r.SaveModel(completed, "last", made_up_checkpoint(server, completed)))
    assert models_at(server, "north", completed) == before


def test_a_site_takes_no_checkpoint_of_a_swarm_from_the_server(server, completed):
    with pytest.raises(ccwf.Error, match="swarm commits at the sites"):
        server.ask("north", r.SaveModel(completed, "best", made_up_checkpoint(server, completed, workflow=1)))


def test_a_site_that_is_no_result_site_writes_no_model(server, completed):
    before = models_at(server, "south", completed)
    with pytest.raises(ccwf.NotAuthorized, match="result_clients"):
        server.ask("south", r.SaveModel(completed, "last", ledger_of(server, completed).results["last"]))
    assert models_at(server, "south", completed) == before


def test_a_site_writes_no_result_that_the_signed_job_does_not_have(server, failed):
    before = files_in(server.kits / "north/jobs" / failed)
    with pytest.raises(ccwf.NotAuthorized, match="no result named filler"):
        server.ask("north", r.SaveModel(failed, "filler", made_up_checkpoint(server, failed)))
    assert files_in(server.kits / "north/jobs" / failed).keys() == before.keys()


def test_the_server_is_not_given_a_swarms_checkpoint(server, completed):
    card = ModelReader(server.identity, completed, "north").card
    request = r.ReadCheckpoint("north", completed, card, ledger_of(server, completed).results["last"], 0)
    with pytest.raises(ccwf.NotAuthorized, match="result_clients"):
        server.ask("north", request)


def test_a_checkpoint_cannot_be_passed_off_under_another_round(server, boss, tmp_path):
    job = boss.submit_job(failing_job(tmp_path, SWARM | {"num_rounds": 3} | FIRST_IS_BEST))
    assert boss.wait_for_job(job, PATIENCE).error
    boss.download_job_result(job, tmp_path / "out")
    best = ledger_of(server, job).results["best"]

    async def answer(name, request, honest):
        return await honest(structs.replace(request, checkpoint=best))

    server.lies.answer = answer
    with pytest.raises(ccwf.Error, match="not the one that was asked for"):
        server.ask("north", r.SaveModel(job, "last", structs.replace(best, round=99, holders=("south",))))


@pytest.mark.parametrize(
    "rule", [{"code": []}, {"submitters": []}, {"server_aggregation": False}], ids=lambda rule: next(iter(rule))
)
def test_a_site_writes_no_model_that_its_policy_has_come_to_forbid(deployment, server, failed, rule):
    deployment.cluster.configure("north", policy=OPEN | rule)
    with pytest.raises(ccwf.Error, match=rf"policy \({next(iter(rule))}"):
        server.ask("north", r.SaveModel(failed, "best", made_up_checkpoint(server, failed)))
    assert not model_path(server.kits / "north/jobs" / failed, "best").exists()


def offer_made_up(server, job, tmp_path, which):
    """Write a model of the server's own into `tmp_path`, and return an offer of it that names its plain hash."""
    kept = made_up_checkpoint(server, job)
    checkpoint = checkpoint_path(server.kits / "hub/jobs" / job, kept)
    write_from_checkpoint(checkpoint, kept, server.order_of(job), tmp_path, which)
    sha256 = hashlib.sha256(model_path(tmp_path, which).read_bytes()).hexdigest()
    return {which: r.ModelOffer(ModelFile(sha256, ("north",), kept.round), kept)}


def test_a_model_that_the_server_made_up_and_sealed_itself_is_not_downloaded(server, boss, completed, tmp_path):
    offers = offer_made_up(server, completed, tmp_path, "last")
    models = ModelSender(server.identity, "north")

    async def answer(name, request, honest):
        if isinstance(request, r.OpenModel | r.ReadModel):
            serve = models.receipt if isinstance(request, r.OpenModel) else models.read
            return serve(tmp_path, request, holder_of(request.card.certificate))
        return offers if isinstance(request, r.GetModels) else await honest(request)

    server.lies.answer = answer
    with pytest.warns(match="given as north's are not its own"):
        boss.download_job_result(completed, tmp_path / "out")
    assert not list(tmp_path.glob("out/models/*"))


def test_a_model_that_has_no_receipt_is_not_downloaded_on_the_servers_word(server, boss, failed, tmp_path):
    """Only the models of release 0.1.0 have none. Here the receipt is that of a file which the site lacks."""
    offers = offer_made_up(server, failed, tmp_path, "best")

    async def answer(name, request, honest):
        if isinstance(request, r.OpenModel):
            request = structs.replace(request, checkpoint=None)
        return offers if isinstance(request, r.GetModels) else await honest(request)

    server.lies.answer = answer
    with pytest.warns(match="north has no record of the best model"):
        boss.download_job_result(failed, tmp_path / "out")


def test_a_download_during_which_the_job_completes_brings_the_final_model(server, boss, tmp_path):
    with Held(tmp_path / "held", rounds=2, held_round=1) as held:
        job = boss.submit_job(held.folder)
        boss.monitor_job(job, PATIENCE, lambda admin, job, meta: meta["round"] is None)

        async def answer(name, request, honest):
            if isinstance(request, r.OpenModel):
                held.release()
                page = await honest(r.GetEvents(job, 0))
                while not page.finished:
                    page = await honest(r.GetEvents(job, page.next, page.tick))
            return await honest(request)

        server.lies.answer = answer
        result = boss.download_job_result(job, tmp_path / "out")
    assert (result.status, result.models["last"]["round"]) == (COMPLETED, 1)
    assert_is_model_of_round(result.model(), 1, SITES)
