"""What holds of every implementation of `Sites`, seen by an admin of a real server."""

import json

import pytest

import ccwf
from tests.deployment.cluster import Cluster
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job
from tests.support.failing import assert_is_model_of_round, failing_job

SITES = ("site-1", "site-2")
TASK = """
    def train(weights, ctx):
        print("hello from", ctx.site)
        return toy.train(weights, ctx)
"""


@pytest.fixture(scope="module", params=["real", "simulated"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(kind, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp(kind), SITES) as cluster:
        for site in SITES:
            cluster.configure(site, policy={"share_logs": True})
        yield cluster.start() if kind == "real" else cluster.start("hub", options=["--simulate", len(SITES)])


@pytest.fixture(scope="module")
def admin(cluster):
    return cluster.connect()


@pytest.fixture(scope="module")
def completed(admin, tmp_path_factory):
    job = admin.submit_job(write_job(tmp_path_factory.mktemp("job"), TASK, [{"use": "swarm", "num_rounds": 2}]))
    assert admin.wait_for_job(job, PATIENCE).status == COMPLETED
    return job


def test_they_say_who_is_there_and_of_which_kind(admin, kind):
    info = admin.get_system_info()
    assert [(site["name"], site["state"]) for site in info["sites"]] == [(site, "connected") for site in SITES]
    assert bool(info["simulated"]) == (kind == "simulated")


def test_each_tells_of_its_machine(admin):
    assert admin.get_machine_info("site-2").keys() == admin.get_machine_info("server").keys()


def test_each_has_its_own_log(admin, completed):
    for site in SITES:
        events = [json.loads(line)["event"] for line in admin.get_job_logs(completed[:8], site).splitlines()]
        assert {event for event in events if event.startswith("hello")} == {f"hello from {site}"}


def test_a_site_that_does_not_exist_is_named(admin, completed):
    with pytest.raises(ccwf.ConfigError, match="has no site 'site-22'"):
        admin.get_job_logs(completed, "site-22")
    with pytest.raises(ccwf.ConfigError, match="'site-22'"):
        admin.shutdown("site-22")


def test_they_hand_over_a_completed_jobs_model(admin, completed, tmp_path):
    assert_is_model_of_round(admin.download_job_result(completed, tmp_path).model(), 1, SITES)


def test_a_job_goes_on_from_a_failed_jobs_model(admin, tmp_path):
    failed = admin.submit_job(failing_job(tmp_path / "failing", {"use": "swarm", "num_rounds": 4}, fails_in=2))
    round = admin.wait_for_job(failed, PATIENCE).models["last"]["round"]
    job = admin.submit_job(
        write_job(tmp_path, "", [{"use": "cross_site_eval", "evaluatees": "@none"}]), start_from=failed
    )
    result = admin.wait_for_job(job, PATIENCE)
    assert result.provenance["start_from"] == {"job_id": failed, "model": "last", "round": round}
    scored = {row["last"]["metrics"]["fingerprint"] for row in result.workflows[0]["evaluations"].values()}
    assert scored == {toy.fingerprint(admin.download_job_result(failed, tmp_path / "failed").model())}


def test_they_hand_over_a_failed_jobs_model_and_forget_the_job(cluster, admin, tmp_path):
    job = admin.submit_job(failing_job(tmp_path, {"use": "swarm", "num_rounds": 4}, fails_in=2))
    assert admin.wait_for_job(job, PATIENCE).error["round"] == 2
    assert_is_model_of_round(admin.download_job_result(job, tmp_path / "out").model(), 1, SITES)
    checkpoints = f"*/jobs/{job}/**/checkpoint-*"
    assert list(cluster.kits.glob(checkpoints))
    admin.delete_job(job)
    assert not list(cluster.kits.glob(checkpoints))


def test_a_model_that_nobody_has_downloaded_outlasts_its_job(cluster, admin, tmp_path):
    job = admin.submit_job(failing_job(tmp_path, {"use": "swarm", "num_rounds": 4}, fails_in=2))
    admin.wait_for_job(job, PATIENCE)
    admin.delete_job(job)
    assert list(cluster.kits.glob(f"*/jobs/{job}/models/last.safetensors"))
