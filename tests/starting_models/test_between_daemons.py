"""`--from` on real daemons, and after their server is restored from a backup. south never takes part in a new job."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ccwf
from ccwf.gate.record import read_entries
from ccwf.server.backup import back_up
from tests.cli import inline
from tests.deployment import recording
from tests.deployment.cluster import Cluster, Daemon
from tests.deployment.hands import Held, job_processes, policy
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, files_in, started, write_job

NEW_SITES = ["north", "west"]
SCORING = [{"use": "cross_site_eval", "evaluatees": "@none"}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its server writes all that it is sent to the file `traffic`."""
    with Cluster(tmp_path_factory.mktemp("from")) as cluster:
        arguments = Path(recording.__file__), cluster.directory / "traffic", cluster.kits / "hub"
        server = cluster.enter_context(started(*arguments, program=sys.executable, stdout=subprocess.DEVNULL))
        cluster.daemons["hub"] = Daemon(server)
        cluster.daemons["hub"].says("listens on")
        yield cluster.start(*cluster.sites)


@pytest.fixture(scope="module")
def admin(cluster):
    return cluster.connect("lead")


@pytest.fixture(scope="module")
def source(cluster, admin):
    """The downloaded result of a job whose models are at south alone."""
    training = {"use": "swarm", "num_rounds": 2, "result_clients": ["south"]}
    folder = write_job(cluster.directory / "source", "", [training], {"size": toy.BIG}, sites=["north", "south"])
    job = admin.submit_job(folder)
    assert admin.wait_for_job(job, PATIENCE).status == COMPLETED
    return admin.download_job_result(job, cluster.directory / "downloaded")


@pytest.fixture
def folder(tmp_path):
    return write_job(tmp_path, "", SCORING, {"size": toy.BIG}, sites=NEW_SITES)


def scored(result):
    """The fingerprints of the model that the job's sites were given."""
    return {row["last"]["metrics"]["fingerprint"] for row in result.workflows[0]["evaluations"].values()}


def places_at_server(cluster, weights):
    """Where any of some short slices of the weights is found."""
    places = {
        "traffic": (cluster.directory / "traffic").read_bytes(),
        "files": b"".join(files_in(cluster.kits / "hub").values()),
    }
    slices = [weights[start : start + 16] for start in range(0, len(weights), 100_000)]
    return [place for place, data in places.items() if any(each in data for each in slices)]


def test_what_cannot_be_started_from_is_refused_at_submission(cluster, admin, source, folder):
    with policy(cluster, "south", download=["boss"]), pytest.raises(ccwf.NotAuthorized, match=r"south refused: lead"):
        admin.submit_job(folder, start_from=source.job_id)
    with pytest.raises(ccwf.NotAuthorized, match="only if they submitted them"):
        cluster.connect("other-lead").submit_job(folder, start_from=source.job_id)
    with pytest.raises(ccwf.JobStateError, match="has no best model"):
        admin.submit_job(folder, start_from=f"{source.job_id}:best")
    with pytest.raises(ccwf.ConfigError, match="not 'bset'"):
        admin.submit_job(folder, start_from=f"{source.job_id}:bset")
    assert [job["job_id"] for job in admin.list_jobs()] == [source.job_id]


def test_the_model_goes_sealed_from_a_holder_that_was_away_even_if_its_job_is_deleted(cluster, admin, source, folder):
    cluster.stop("south")
    arguments = "submit", folder, "--kit", cluster.kits / "lead", "--from", source.job_id[:8]
    submitted = inline.ccwf(*arguments)
    job = submitted.stdout.strip()
    assert "the starting model, for up to 3600 s: its holder south cannot be reached" in submitted.stderr
    admin.delete_job(source.job_id)
    cluster.start("south")
    result = admin.wait_for_job(job, PATIENCE)
    assert scored(result) == {toy.fingerprint(source.model())}
    assert result.provenance["start_from"] == {"job_id": source.job_id, "model": "last", "round": 1}

    weights = source.model()["w"].tobytes()
    assert (cluster.directory / "traffic").stat().st_size > 3 * len(weights)  # the download and both copies did pass
    assert places_at_server(cluster, weights) == []

    sent = read_entries(cluster.kits / "south/sent", source.job_id)
    copies = [(entry.to, entry.kind, entry.digest) for entry in sent if f"to start job {job}" in entry.about]
    assert sorted(copies) == [(site, "download", f"sha256:{source.models['last']['sha256']}") for site in NEW_SITES]

    # A clone has the same starting model and another submitter, of whom the holder hears only from the sites.
    clone = cluster.connect("boss").clone_job(job, {"job.seed": 1})
    refused = admin.wait_for_job(clone, PATIENCE)
    assert refused.provenance["start_from"] == result.provenance["start_from"]
    assert refused.status == "FINISHED:CAN_NOT_SCHEDULE"
    assert "south refused: boss is not listed in its policy (download)" in refused.error["message"]
    assert not list(cluster.kits.glob(f"*/jobs/{clone}/recovery"))

    # The control: a model that is put among a job's files does pass the server in the clear, and the search finds it.
    shutil.copy(source.directory / "models/last.safetensors", folder / "start.safetensors")
    (folder / ".ccwfignore").write_text("!start.safetensors\n")
    admin.abort_job(admin.submit_job(folder))
    assert places_at_server(cluster, weights) == ["traffic", "files"]


def test_a_restored_server_says_why_its_job_fails_and_finds_the_newest_model(cluster, admin, tmp_path):
    with Held(tmp_path / "held", NEW_SITES, rounds=9, held_round=4) as held:
        cluster.stop("west")  # so that the backup has the job before its first commit
        job = admin.submit_job(held.folder)
        back_up(cluster.kits / "hub", tmp_path / "backup")
        cluster.start("west")
        admin.monitor_job(job, PATIENCE, lambda admin, job, meta: meta["round"] != 3)
        held.entered.wait(2)
        cluster.stop("hub", signal=signal.SIGKILL)
        shutil.copy(tmp_path / "backup/jobs.db", cluster.kits / "hub")
        cluster.start("hub")
        failed = admin.wait_for_job(job, PATIENCE)
        assert "restored from a backup" in failed.error["message"]
        for process in job_processes(cluster):
            process.wait(PATIENCE)
    newest = admin.download_job_result(job, tmp_path / "newest")
    assert newest.models["last"]["round"] == 3
    with pytest.raises(ccwf.JobStateError, match="submit --from"):
        admin.resume_job(job)
    again = admin.submit_job(write_job(tmp_path, "", SCORING, sites=NEW_SITES), start_from=job)
    assert scored(admin.wait_for_job(again, PATIENCE)) == {toy.fingerprint(newest.model())}
