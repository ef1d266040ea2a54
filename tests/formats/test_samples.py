"""Today's code opens what each release stored. See README.md before changing anything here."""

import json
import time

import numpy as np
import pytest

import ccwf
from ccwf.job.files.bundle import files_of, make_bundle
from ccwf.kit.keys import PrivateKeys, read_request
from ccwf.kit.kit import open_kit
from ccwf.kit.provision import provision
from ccwf.kit.roster import Roster
from ccwf.kit.settings import SiteSettings, load_settings
from ccwf.protocol.order import Order
from ccwf.report.html.page import write_report
from ccwf.site.job_records import SiteJobRecords
from ccwf.storage.checkpoint_file import copy_of_checkpoint
from ccwf.tensors.snapshot_file import read_snapshot
from ccwf.trust.certificates import Root
from ccwf.workflow.value_codec import thaw
from tests.end_to_end.harness import COMPLETED, PATIENCE, files_in
from tests.formats.daemons import ADMIN, SITES, running

SUMS = [33, 53.25, 70.125, 88.6875]  # of each round's model, in a run that nothing interrupted
FAILURE = {"site": "south", "workflow": "swarm", "round": 1, "message": "ValueError: on purpose (task.py:21)"}


def exactly(weights):
    return {name: (value.dtype, value.shape, value.tobytes()) for name, value in weights.items()}


def assert_complete(result, sample):
    assert (result.status, result.sites, result.error) == (COMPLETED, SITES, None)
    swarm, evaluation = result.workflows
    assert [entry["metrics"]["sum"] for entry in swarm["rounds"]] == SUMS
    assert swarm["best"] == {"round": 0, "metric": "earliness", "value": -1}
    sums = {model: score["metrics"]["sum"] for model, score in evaluation["evaluations"]["north"].items()}
    assert sums == {"north": 65.0625, "south": 85.3125, "last": SUMS[-1], "best": SUMS[0]}
    undisturbed = ccwf.JobResult.load(sample / "downloads/completed")
    for which, total, steps in (("last", SUMS[-1], 4), ("best", SUMS[0], 1)):
        model = result.model(which)
        assert (model["w"].dtype, model["w"].shape, model["w"].sum(), model["steps"]) == ("f4", (2, 3), total, steps)
        assert exactly(model) == exactly(undisturbed.model(which))


def test_results_load_and_make_reports(sample, jobs):
    completed, failed = (ccwf.JobResult.load(sample / "downloads" / name) for name in ("completed", "failed"))
    assert_complete(completed, sample)
    assert {row["kind"] for row in completed.metrics()} == {"train", "score", "evaluation", "logged"}
    assert (failed.status, failed.error) == ("FINISHED:EXECUTION_EXCEPTION", FAILURE)
    assert jobs["completed"] in write_report(completed, sample).read_text()
    assert "on purpose" in write_report(failed, sample).read_text()


def test_kits_open(sample):
    kits = sample / "kits"
    hub, north, admin = (
        open_kit(kits / "hub", "server"),
        open_kit(kits / "north", "site"),
        open_kit(kits / ADMIN, "admin"),
    )
    assert (north.project, north.server) == ("throw-away-keys-for-tests", "127.0.0.1:8002")
    assert north.server_key == hub.identity.curve.public
    assert admin.identity.signer == ("admin", ADMIN, "one", "project_admin")
    assert admin.identity.expires > time.time() + 50 * 365 * 86400
    assert set(Roster.watch(hub).members()) == {*SITES, "west", ADMIN}
    settings = load_settings(north.directory, SiteSettings)
    assert (settings.max_jobs, settings.policy.submitters, settings.policy.download) == (2, (ADMIN,), "any")
    assert read_request(sample / "west/west.csr", "west") == PrivateKeys.load(sample / "west").public()


def test_the_root_keeps_its_kits_and_admits_a_new_site(sample):
    kits, before = sample / "kits", files_in(sample / "kits/north")
    with (sample / "project.yml").open("a") as project:
        project.write("  - {name: east, type: site}\n")
    provision(sample / "project.yml", kits)
    assert files_in(kits / "north") == before
    east = open_kit(kits / "east", "site").identity
    assert Root(open_kit(kits / "north", "site").identity.root).identify(east.certificate)[0].name == "east"
    assert Roster.watch(open_kit(kits / "hub", "server")).by_key(east.curve.public).name == "east"


def test_the_bundle_holds_the_job_which_still_has_its_hash(sample):
    """Sites' policies list such hashes."""
    (path,) = (sample / "kits/hub/bundles").iterdir()
    assert {name: bytes(data) for name, (_, data) in files_of(path.read_bytes()).items()} == files_in(sample / "job")
    assert make_bundle(sample / "job").digest == path.name


def test_a_sites_records_hold_the_signed_orders(sample, jobs):
    kit = open_kit(sample / "kits/north", "site")
    for name, job in jobs.items():
        record = SiteJobRecords(lambda job: kit.directory / "jobs" / job).get(job)
        signer, order = Root(kit.identity.root).verify(record.order, Order)
        assert (signer.name, record.submitter.name, order.job, order.sites) == (ADMIN, ADMIN, job, tuple(SITES))
        assert record.finished == (name != "interrupted")


def test_a_checkpoint_and_a_state_snapshot_hold_their_values(sample):
    recovery = sample / "workspace/sites/north/recovery"
    (checkpoint,), (snapshot,) = recovery.glob("checkpoint-*-r1"), recovery.glob("state-*-r1")
    assert read_snapshot(checkpoint).models[0].copy()["w"].sum() == SUMS[1]
    state = thaw(read_snapshot(snapshot))
    logged = ccwf.JobResult.load(sample / "workspace").logged
    (speed,) = [entry["value"] for entry in logged if (entry["site"], entry["round"]) == ("north", 1)]
    assert exactly({"speed": state["speed"]}) == exactly({"speed": np.full(3, speed, np.float32)})
    assert repr(state["plain"]) == repr([None, True, 2**70, 0.5, "north", b"\0", (1,), {1: np.int8(2)}])


def test_an_interrupted_simulation_resumes_to_the_undisturbed_bytes(sample):
    before = ccwf.JobResult.load(sample / "workspace")
    assert (before.status, len(before.workflows[0]["rounds"])) == ("FINISHED:ABORTED", 2)
    result = ccwf.simulate(sample / "job", workspace=sample / "workspace", overrides={"stop": "hang"}, resume=True)
    assert result.job_id == before.job_id
    assert_complete(result, sample)


def test_a_stopped_federation_remembers_its_jobs_and_finishes_the_open_one(sample, jobs):
    with running(sample / "kits") as admin:
        admin.wait_for_job(jobs["interrupted"], PATIENCE)
        for name in ("interrupted", "completed"):
            assert_complete(admin.download_job_result(jobs[name], sample / name), sample)
        assert [job["job_id"] for job in admin.list_jobs()] == [jobs[n] for n in ("completed", "failed", "interrupted")]
        assert admin.wait_for_job(jobs["failed"], PATIENCE).error == FAILURE
        with pytest.raises(ccwf.NotAuthorized, match="share_logs"):  # the settings that 0.1.0 wrote set nothing
            admin.get_job_logs(jobs["failed"], "south")
        (sample / "kits/south/settings.yaml").write_text("policy: {share_logs: true}")
        log = admin.get_job_logs(jobs["failed"], "south")
        assert FAILURE["message"] in [json.loads(line)["event"] for line in log.splitlines()]
        states = {site["name"]: site["state"] for site in admin.get_system_info()["sites"]}
        assert states == {"north": "connected", "south": "connected", "west": "disabled"}
        assert (ADMIN, jobs["deleted"]) in [(entry["who"], entry["target"]) for entry in admin.get_audit_trail()]


def test_another_sites_copy_of_a_checkpoint_has_the_same_bytes(sample, tmp_path):
    original = min(sample.glob("kits/north/jobs/*/recovery/checkpoint-*"))
    stored = read_snapshot(original)
    copy_of_checkpoint(stored.body, stored.models).write(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == original.read_bytes()
