"""What an operator does with many jobs, and what the daemons tell of them, on the cluster of this folder."""

import json
import shutil
import subprocess

import pytest

import ccwf
from ccwf.admin.connection import Connection
from ccwf.job.files.bundle import make_bundle
from ccwf.protocol.requests import ReadBundle
from ccwf.wire.rpc import MAX_OPEN
from tests.cli.inline import ccwf as command
from tests.deployment.cluster import Daemon
from tests.end_to_end.harness import started

NOWHERE = {"job.sites": ["north", "west"]}  # west never runs, so such a job stays queued


@pytest.fixture
def console(cluster):
    return lambda line, *flags, code=0: command("admin", cluster.kits / "boss", *flags, "-c", line, code=code)


def line_with(daemon, text, since=0):
    """The daemon's first line with `text` among those from number `since` on, once it is there."""
    while not (found := [line for line in daemon.lines[since:] if text in line]):
        daemon.says("")
    return found[0]


def test_waits_that_have_timed_out_hold_no_place_at_the_server(cluster, queued):
    admin = cluster.connect("boss")
    for _ in range(MAX_OPEN + 5):
        with pytest.raises(ccwf.Timeout):
            admin.wait_for_job(queued, timeout=0.02)
    admin.abort_job(queued)


def test_a_second_daemon_with_a_kit_is_kept_out_and_named(cluster, admin, console, tmp_path):
    before = next(site for site in admin.get_system_info()["sites"] if site["name"] == "north")
    kit = tmp_path / "clone"
    shutil.copytree(cluster.kits / "north", kit, ignore=lambda _, names: [n for n in names if "." not in n[1:]])
    with started("site", kit, stdout=subprocess.DEVNULL) as process:
        Daemon(process).says(f"the daemon at {before['address']} uses this kit too")
        cluster.daemons["hub"].says("two daemons run with this kit")
        [north] = json.loads(console("check_status client north", "--json").stdout)
        text = console("check_status").stdout
    assert (north["state"], north["address"], len(north["standbys"])) == ("connected", before["address"], 1)
    assert f"kept out while the one at {north['address']} is there" in text
    assert "west has no connection on record" in text
    assert f"the one at {north['address']} stays, and the one at 127.0.0.1:" in admin.get_audit_trail(1)[0]["outcome"]


def test_status_says_since_when_a_site_is_away(cluster, admin, console):
    hub = cluster.daemons["hub"]
    known = len(hub.lines)
    admin.disable_client("south")
    try:
        [south] = json.loads(console("check_status client south", "--json").stdout)
        assert south["away_since"] > admin.get_system_info()["start_time"]
        assert "south has been away since 20" in console("check_status client").stdout
    finally:
        admin.enable_client("south")
        line_with(hub, "south is connected", known)
    assert json.loads(console("check_status client south", "--json").stdout)[0]["away_since"] is None


def test_the_daemons_logs_tell_who_submitted_what_and_how_it_ended(cluster, failed):
    ended = f"job {failed} (toy) is "
    hub = cluster.daemons["hub"]
    line = line_with(next((earlier for earlier in cluster._all if ended in "".join(earlier.lines)), hub), ended)
    assert "EXECUTION_EXCEPTION: ValueError (task.py:" in line
    assert "site=south workflow=swarm round=0" in line
    line_with(cluster.daemons["north"], f"job {failed} (toy) of boss is accepted")
    line_with(cluster.daemons["north"], f"job {failed} (toy) of boss is FINISHED:EXECUTION_EXCEPTION")
    assert not any("no data" in line for daemon in cluster.daemons.values() for line in daemon.lines)


def test_a_site_logs_downloads_and_refusals(cluster, admin, completed, tmp_path, request):
    admin.download_job_result(completed, tmp_path / "first")
    request.getfixturevalue("withholding")
    north = cluster.daemons["north"]
    known = len(north.lines)
    with pytest.warns(UserWarning, match="was not downloaded"):
        admin.download_job_result(completed, tmp_path / "second")
    line_with(north, f"refused the best model of job {completed} to boss", known)
    line_with(north, f"boss downloads from job {completed}: the best model site=north kind=download")


def test_list_jobs_filters_by_status_before_it_counts(admin, console, completed, failed, queued):
    def ids(status, **arguments):
        return [job["job_id"] for job in admin.list_jobs(status=status, **arguments)]

    assert ids("submitted") == [queued]
    assert {completed, failed, queued} & set(ids("FINISHED")) == {completed, failed}
    assert {completed, failed, queued} & set(ids(["Failed", "SUBMITTED"])) == {failed, queued}
    assert ids("FINISHED:COMPLETED", limit=1) == ids("completed")[-1:] != []
    assert queued[:8] in console("list_jobs -s running --status submitted").stdout
    assert "status must be one of SUBMITTED, " in console("list_jobs -s done", code=2).stderr
    with pytest.raises(ccwf.ConfigError, match="must be one of"):
        admin.list_jobs(status=[])


def test_delete_job_takes_several_and_deletes_none_if_one_is_wrong(admin, console, queued):
    ended = [admin.clone_job(queued) for _ in range(4)]
    for job in ended:
        admin.abort_job(job)
    with pytest.raises(ccwf.JobNotFound):
        admin.delete_job([ended[0], "nothing"])
    with pytest.raises(ccwf.JobStateError, match="No job was deleted"):
        admin.delete_job([ended[0], queued])
    admin.delete_job([*ended[:2], ended[0][:8]])
    assert json.loads(console(f"delete_job {ended[2]} {ended[3]}", "--json").stdout) == {"job_ids": ended[2:]}
    assert not {job["job_id"] for job in admin.list_jobs()} & set(ended)


def test_a_refusal_among_several_deletions_says_which_jobs_have_gone(cluster, admin, queued):
    lead = cluster.connect("lead")
    own = lead.clone_job(queued)
    for job in own, queued:
        admin.abort_job(job)
    with pytest.raises(ccwf.NotAuthorized, match=f"job {queued}: lead .* Deleted before it: {own}"):
        lead.delete_job([own, queued])
    assert [job["job_id"] for job in admin.list_jobs() if job["job_id"] in (own, queued)] == [queued]


def test_a_download_has_the_code_that_was_signed_and_never_replaces_yours(admin, completed, tmp_path):
    bundle = admin.get_job_meta(completed)["bundle"]
    admin.download_job_result(completed, tmp_path)
    assert make_bundle(tmp_path / "job-code").digest == bundle
    (tmp_path / "job-code/__pycache__").mkdir()
    (tmp_path / "job-code/__pycache__/task.pyc").touch()
    admin.download_job_result(completed, tmp_path)
    (tmp_path / "job-code/task.py").write_text("mine")
    with pytest.warns(UserWarning, match="code is not as ccwf wrote it"):
        admin.download_job_result(completed, tmp_path)
    assert (tmp_path / "job-code/task.py").read_text() == "mine"


def test_each_reading_of_code_is_one_row_of_the_audit_trail_wherever_it_starts(admin, queued):
    def rows():
        return [row["action"] for row in admin.get_audit_trail(10) if row["target"] == queued]

    admin.clone_job(queued, {"job.seed": 5})
    assert rows().count("download the code") == 1
    assert admin._connection.ask(ReadBundle(queued, 1))
    assert rows().count("download the code") == 2


def test_code_that_the_server_has_changed_is_left_out_of_a_download(admin, completed, tmp_path, monkeypatch):
    ask = Connection.ask

    def ask_a_liar(self, request, **options):
        reply = ask(self, request, **options)
        return reply.replace(b"no data", b"no date") if isinstance(request, ReadBundle) else reply

    monkeypatch.setattr(Connection, "ask", ask_a_liar)
    with pytest.warns(UserWarning, match="code was not downloaded: .* not what the submitter signed"):
        result = admin.download_job_result(completed, tmp_path)
    assert result.model("best")
    assert not (tmp_path / "job-code").exists()


def test_a_clone_takes_changes_over_the_overrides_that_it_had(admin, console, job):
    first = admin.submit_job(job, {**NOWHERE, "size": 7, "swarm.num_rounds": 3})
    assert "job.yaml" not in (refusal := console(f"clone_job {first} --set swarm.num_round=1", code=2).stderr)
    assert "Did you mean 'num_rounds'?" in refusal
    answer = console(f"clone_job {first} --set swarm.num_rounds=1 --set job.sites=north,south", "--json")
    admin.abort_job(first)
    result = admin.wait_for_job(clone := json.loads(answer.stdout)["job_id"])
    assert (result.status, len(result.workflows[0]["rounds"])) == ("FINISHED:COMPLETED", 1)
    assert next(admin.follow(clone)).overrides == {"size": 7, "swarm.num_rounds": 1, "job.sites": ["north", "south"]}
    old, new = admin.get_job_meta(first), admin.get_job_meta(clone)
    assert (new["job_name"], new["bundle"]) == (old["job_name"], old["bundle"])


def test_a_changed_clone_of_another_admins_job_takes_no_class_from_its_folder(cluster, admin, job, queued):
    theirs = cluster.connect("lead").submit_job(job, NOWHERE)
    with pytest.raises(ccwf.NotAuthorized, match="would have to run the strategy 'task:Own'"):
        admin.clone_job(admin.clone_job(theirs, {"job.seed": 5}), {"swarm.strategy": "task:Own"})


def test_a_clone_never_runs_another_admins_workflow_on_this_machine(cluster, admin, queued, tmp_path):
    folder = tmp_path / "job"
    folder.mkdir()
    (folder / "job.yaml").write_text("sites: [north, west]\nworkflows: [{use: 'own:Own'}]")
    (folder / "own.py").write_text(
        f"import ccwf\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(ccwf.ServerSideController):\n    def needs(self): return set()\n"
    )
    lead = cluster.connect("lead")
    theirs = lead.submit_job(folder)
    assert lead.get_job_meta(lead.clone_job(lead.clone_job(theirs), {"job.seed": 5}))["sites"] == ["north", "west"]
    (tmp_path / "ran").unlink()
    with pytest.raises(ccwf.NotAuthorized, match="would have to run the workflow 'own:Own'"):
        admin.clone_job(theirs, overrides={"job.seed": 5})
    clone_of_clone = admin.clone_job(admin.clone_job(theirs))
    with pytest.raises(ccwf.NotAuthorized, match="would have to run the workflow 'own:Own'"):
        admin.clone_job(clone_of_clone, {"job.seed": 5})
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ccwf.NotAuthorized, match="only if they submitted them"):
        cluster.connect("other-lead").clone_job(theirs, {"job.seed": 5})
