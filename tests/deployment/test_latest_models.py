"""The models of deployed jobs that are running, have failed or were aborted."""

import hashlib
import shutil
from unittest.mock import patch

import pytest

import ccwf
from ccwf.admin import download
from ccwf.protocol import requests as r
from ccwf.tensors.model_files import read_model
from ccwf.trust.credentials import download_scope, make_credential
from tests.deployment.cluster import SITES, Cluster
from tests.deployment.hands import Caller, Held, policy
from tests.end_to_end.harness import COMPLETED, PATIENCE, files_in
from tests.support import personal
from tests.support.failing import FIRST_IS_BEST, assert_is_model_of_round, failing_job
from tests.support.personal_job import personal_job

THREE_PIECES = 700_000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        for site in SITES[:2]:
            cluster.configure(site, policy={"server_aggregation": True})
        yield cluster.start()


@pytest.fixture(scope="module")
def admin(cluster):
    return cluster.connect()


def failed(admin, folder):
    result = admin.wait_for_job(admin.submit_job(folder), PATIENCE)
    assert result.status == "FINISHED:EXECUTION_EXCEPTION"
    return result


def until_round(admin, job, round):
    admin.monitor_job(job, PATIENCE, lambda admin, job, meta: (meta["round"] or 0) < round)


def keepers(cluster, job):
    return {path.parts[-5] for path in cluster.kits.glob(f"*/jobs/{job}/models/last.safetensors")}


def test_a_running_job_gives_its_latest_model_and_the_server_never_learns_a_models_hash(cluster, admin, tmp_path):
    with Held(tmp_path / "held", rounds=4, held_round=2) as held:
        job = admin.submit_job(held.folder)
        until_round(admin, job, 1)
        running = admin.download_job_result(job, tmp_path / "out")
        assert (running.status, running.models["last"]["round"]) == ("RUNNING", 1)
        assert_is_model_of_round(running.model(), 1, SITES[:2])
        assert keepers(cluster, job) == set()
        held.release()
        told = admin.wait_for_job(job, PATIENCE)
    assert (told.status, told.models["last"]) == (COMPLETED, {"sha256": None, "sites": [*SITES[:2]], "round": 3})
    done = admin.download_job_result(job, tmp_path / "out")
    assert_is_model_of_round(done.model(), 3, SITES[:2])
    sha256 = hashlib.sha256((tmp_path / "out/models/last.safetensors").read_bytes())
    assert done.models["last"]["sha256"] == sha256.hexdigest()
    stored = b"".join(files_in(cluster.kits / "hub").values())
    checksums = [path.read_bytes()[-16:] for path in cluster.kits.glob(f"*/jobs/{job}/recovery/checkpoint-*")]
    assert checksums
    for secret in (sha256.digest(), sha256.hexdigest().encode(), *checksums):
        assert secret not in stored


def test_a_download_keeps_up_with_rounds_that_are_quicker_than_it(admin, tmp_path):
    job = admin.submit_job(failing_job(tmp_path, {"use": "swarm", "num_rounds": 10**6}, fails_in=-1))
    until_round(admin, job, 3)
    for _ in range(2):
        result = admin.download_job_result(job, tmp_path / "out")
        round = result.models["last"]["round"]
        assert_is_model_of_round(result.model(), round, SITES)
        assert len(result.workflows[0]["rounds"]) > round
    admin.abort_job(job)
    result = admin.download_job_result(job, tmp_path / "out")
    assert result.models["last"]["round"] == result.workflows[0]["rounds"][-1]["round"]
    assert_is_model_of_round(result.model(), result.models["last"]["round"], SITES)


def test_only_a_result_site_keeps_and_hands_over_the_model_though_others_hold_the_checkpoint(cluster, admin, tmp_path):
    workflow = {"use": "swarm", "num_rounds": 4, "result_clients": ["west"], **FIRST_IS_BEST}
    job = failed(admin, failing_job(tmp_path, workflow, size=THREE_PIECES)).job_id
    assert not list(cluster.kits.glob(f"west/jobs/{job}/recovery/checkpoint-*-r1"))
    with policy(cluster, "west", download=[]), pytest.warns(match="west refused"):
        refused = admin.download_job_result(job, tmp_path / "out")
    with pytest.raises(ccwf.Error, match="never fetched"):
        refused.model()
    result = admin.download_job_result(job, tmp_path / "out")
    assert [result.models[which]["round"] for which in ("last", "best")] == [1, 0]
    assert_is_model_of_round(result.model("last"), 1, SITES)
    assert_is_model_of_round(result.model("best"), 0, SITES)
    admin.delete_job(job)
    assert keepers(cluster, job) == {"west"}


def test_a_failed_fedavg_has_its_models_at_the_sites_when_it_is_deleted(cluster, admin, tmp_path):
    told = failed(admin, failing_job(tmp_path, {"use": "fedavg", "num_rounds": 4}, sites=[*SITES[:2]]))
    assert told.models["last"] == {"sha256": None, "sites": [*SITES[:2]], "round": 1}
    assert_is_model_of_round(admin.download_job_result(told.job_id, tmp_path / "out").model(), 1, SITES[:2])
    admin.delete_job(told.job_id)
    assert keepers(cluster, told.job_id) == set(SITES[:2])
    assert not list(cluster.kits.glob(f"*/jobs/{told.job_id}/recovery"))


def test_each_download_is_one_row_of_the_audit_trail_wherever_it_starts(cluster, admin, tmp_path):
    job = failed(admin, failing_job(tmp_path, {"use": "swarm", "num_rounds": 4}, size=THREE_PIECES)).job_id

    def rows():
        return [row["target"] for row in admin.get_audit_trail() if row["action"] == "download a model"]

    before = len(rows())
    admin.download_job_result(job, tmp_path / "out")
    [target] = rows()[before:]
    with Caller(cluster, "boss", "admin", "calls model") as caller:
        card = make_credential(caller.identity, download_scope(job), "boss").card
        for offset in (1, 1 + r.PIECE, 1, 1 + r.PIECE):
            assert caller.ask(r.ReadModel(target.split()[1], job, card, "last", offset)) is None
    assert rows()[before:] == [target] * 3


def test_deleting_a_job_whose_result_site_is_away_leaves_the_model_with_the_holders(cluster, admin, tmp_path):
    with Held(tmp_path / "held", SITES, rounds=4, held_round=2) as held:
        job = admin.submit_job(held.folder, {"swarm.result_clients": ["west"]})
        until_round(admin, job, 1)
        cluster.stop("west")
        admin.abort_job(job)
    admin.delete_job(job)
    cluster.start("west")
    assert keepers(cluster, job) == {"north", "south"}
    assert_is_model_of_round(read_model(cluster.kits / f"north/jobs/{job}/models/last.safetensors"), 1, SITES)


def test_a_simulating_server_gives_a_failed_jobs_model_and_deletes_none_that_was_never_downloaded(tmp_path):
    folder = failing_job(tmp_path, {"use": "swarm", "num_rounds": 4})
    sites = ["site-1", "site-2"]
    with Cluster(tmp_path / "cluster") as cluster:
        admin = cluster.start("hub", options=("--simulate", 2)).connect()
        fetched, left = (failed(admin, folder).job_id for _ in range(2))
        assert_is_model_of_round(admin.download_job_result(fetched, tmp_path / "out").model(), 1, sites)
        admin.delete_job(fetched)
        admin.delete_job(left)
    [kept] = cluster.kits.glob("hub/jobs/*/models/*")
    assert kept == cluster.kits / f"hub/jobs/{left}/models/last.safetensors"
    assert_is_model_of_round(read_model(kept), 1, sites)


@pytest.mark.parametrize(("use", "fails_in"), [("fedavg", 3), ("swarm", -1)])
def test_a_download_has_no_local_tensors_and_each_site_has_its_whole_models(cluster, admin, tmp_path, use, fails_in):
    sites = SITES[:2]
    workflow = {"use": use, "num_rounds": personal.ROUNDS, "key_metric": "goal"}
    job = admin.submit_job(personal_job(tmp_path, [workflow], {"fails_in": fails_in}, sites=list(sites)))
    admin.wait_for_job(job, PATIENCE)
    with patch.object(download, "_expected_sha256", wraps=download._expected_sha256) as checked:
        result = admin.download_job_result(job, tmp_path / "out")
    assert [call.args[-1].whole_sha256 for call in checked.call_args_list] == [None, None]  # of the sites' receipts
    assert list(read_model(tmp_path / "out/models/best.safetensors")) == ["first", "last"]
    assert list(result.model("best", shared_only=True)) == ["first", "last"]
    for options in ({}, {"site": "north"}):
        with pytest.raises(ccwf.Error, match=r"the downloaded best model is not whole.*shared_only=True"):
            result.model("best", **options)
    if result.status == COMPLETED:  # the whole model does not take the place of a missing file
        for site in sites:
            (cluster.kits / site / f"jobs/{job}/models/best.shared.safetensors").unlink()
        with pytest.warns(match="cannot read the best model"):
            admin.download_job_result(job, tmp_path / "again")
    admin.delete_job(job)

    def model_of(site, which):
        return read_model(cluster.kits / site / f"jobs/{job}/models/{which}.safetensors")

    personal.assert_scores_as_recorded(result, model_of, sites)
    assert not list(cluster.kits.glob(f"*/jobs/{job}/models/local.*"))


def test_a_site_that_was_away_at_the_end_keeps_its_local_tensors_when_the_job_is_deleted(cluster, admin, tmp_path):
    workflow = {"use": "swarm", "num_rounds": personal.ROUNDS, "key_metric": "goal"}
    job = admin.submit_job(personal_job(tmp_path, [workflow], {"fails_in": 3}, sites=list(SITES[:2])))
    admin.wait_for_job(job, PATIENCE)
    result = admin.download_job_result(job, tmp_path / "out")
    cluster.stop("south")
    directory = cluster.kits / f"south/jobs/{job}"
    for written_at_the_end in ("models", "receipts"):
        shutil.rmtree(directory / written_at_the_end, ignore_errors=True)
    admin.delete_job(job)
    cluster.start("south")
    (tmp_path / "other").mkdir()
    other = failed(admin, failing_job(tmp_path / "other", {"use": "swarm"}, fails_in=0, sites=list(SITES[:2])))
    admin.delete_job(other.job_id)  # which waits until the site has been told of all deletions
    assert not (directory / "recovery").exists()
    for which in ("last", "best"):
        round = result.models[which]["round"]
        shared = result.model(which, shared_only=True)
        local = read_model(directory / f"models/local.view-1-round-{round}.safetensors")
        whole = {"first": shared["first"], **local, "last": shared["last"]}
        scores = result.workflows[0]["rounds"][round]["scores"]
        assert personal.fingerprint(whole) == scores["south"]["metrics"]["fingerprint"]
