"""`stop_job`, and `resume_job` with changes, on real daemons."""

import json

import pytest

import ccwf
from tests.cli import inline
from tests.end_to_end.harness import COMPLETED, PATIENCE

SITES = {"job.sites": ["north", "south"]}


def rounds_of(result):
    return [entry["round"] for entry in result.workflows[0]["rounds"]]


def test_a_queued_job_is_stopped_at_its_first_commit_and_then_given_more_rounds(cluster, admin, job, gate, tmp_path):
    def console(command, **options):
        return inline.ccwf("admin", cluster.kits / "boss", "--json", "-c", command, **options)

    blocking = admin.submit_job(job, SITES | {"gate": gate.name})
    id = admin.submit_job(job, SITES)
    with pytest.raises(ccwf.NotAuthorized, match="only if they submitted"):
        cluster.connect("lead").stop_job(id)
    assert json.loads(console(f"stop_job {id[:8]}").stdout) == {"job_id": id}
    with pytest.raises(ccwf.JobStateError, match="Only a job that has ended"):
        admin.resume_job(id, {"swarm.num_rounds": 3})
    admin.abort_job(blocking)
    stopped = admin.wait_for_job(id, PATIENCE)
    assert (stopped.status, rounds_of(stopped)) == (COMPLETED, [0])
    admin.download_job_result(id, tmp_path / "out")
    with pytest.raises(ccwf.JobStateError, match="is over already"):
        admin.stop_job(id)

    with pytest.raises(ccwf.ConfigError, match=r"overrides\['size'\]: a resume cannot change this"):
        admin.resume_job(id, {"size": 5})
    with pytest.raises(ccwf.ConfigError, match=r"swarm\.min_clients"):
        admin.resume_job(id, {"swarm.min_clients": 5})
    assert (admin.get_job_status(id), admin.get_job_meta(id)["attempt"]) == (COMPLETED, 0)

    console(f"resume_job {id} --set swarm.num_rounds=3 --set swarm.patience=5")
    admin.wait_for_job(id, PATIENCE)
    result = admin.download_job_result(id, tmp_path / "out")
    assert (result.status, rounds_of(result), result.models["last"]["round"]) == (COMPLETED, [0, 1, 2], 2)
    assert ccwf.JobResult.load(tmp_path / "out").models["last"]["sha256"] != stopped.models["last"]["sha256"]
    assert result.provenance["overrides"] == SITES | {"swarm.num_rounds": 3, "swarm.patience": 5}
    assert [event["kind"] for event in result.events] == ["stop_requested", "stopped", "resumed", "reopened"]
    audit = [(entry["who"], entry["action"], entry["outcome"]) for entry in admin.get_audit_trail()]
    assert ("boss", "stop", "done") in audit
    assert audit[-3][:2] == ("boss", "resume") and audit[-3][2].endswith("swarm.num_rounds=3, swarm.patience=5")


def test_a_job_that_waits_for_a_site_starts_without_it_once_a_resume_sets_min_clients(admin, job, gate):
    id = admin.submit_job(job, {"job.sites": ["north", "south", "west"], "gate": gate.name})
    assert list(admin.get_job_meta(id)["waiting_for"]) == ["west"]
    admin.abort_job(id)
    admin.resume_job(id, {"swarm.min_clients": 2})
    first = next(event for event in admin.follow(id, PATIENCE) if isinstance(event, ccwf.RoundFinished))
    admin.abort_job(id)
    assert list(first.record.absent) == ["west"]
