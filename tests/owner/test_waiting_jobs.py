"""Jobs that wait for their sites' owners, with real daemons. South asks, and so does west. North takes any code."""

import json

import pytest

from ccwf.admin.commands import job_commands
from ccwf.protocol.events import RoundFinished
from ccwf.protocol.requests import GetEvents
from tests.cli.inline import ccwf
from tests.deployment.cluster import Cluster
from tests.deployment.hands import Held, job_processes, policy
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job

PAIR = ["north", "south"]
REFUSED = "FINISHED:CAN_NOT_SCHEDULE"
LEAVES_A_MARK = "Path(os.getcwd(), '..', 'imported').touch()"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("owners")) as cluster:
        for site in ("south", "west"):
            (cluster.kits / site / "settings.yaml").write_text("")
        yield cluster.start()


@pytest.fixture(scope="module")
def lead(cluster):
    return cluster.connect("lead")


def owner(cluster, line, site="south"):
    return json.loads(ccwf("owner", cluster.kits / site, "--json", "-c", line).stdout)


def asks_for_approval(cluster, job, site="south"):
    cluster.daemons[site].says(f"job {job} (toy) of lead waits for approval")


def waiting_for(lead, job):
    """Once the sites have answered, which on a busy machine may be after the submission has returned."""
    tick = None
    while any(words in str(reasons := lead.get_job_meta(job)["waiting_for"]) for words in ("no answer", "fetching")):
        tick = lead._connection.ask(GetEvents(job, 2**62, tick)).tick
    return reasons


def drained(lead):
    return [site["name"] for site in lead.get_system_info()["sites"] if site["drained"]]


def ending(lead, job):
    lead.wait_for_job(job, PATIENCE)
    meta = lead.get_job_meta(job)
    return meta["status"], meta["error"]["site"], meta["error"]["message"]


def test_a_job_waits_through_restarts_with_nothing_of_it_run_and_one_approval_serves_a_sweep(cluster, lead, tmp_path):
    folder = write_job(tmp_path, LEAVES_A_MARK, params={"lr": 0.1, "note": None}, sites=PAIR)
    job = lead.submit_job(folder, {"note": 1})  # which is more than a number in the place of one
    command = f"approval by its owner, with: ccwf owner KIT -c 'approve_job {job[:8]}'"
    assert waiting_for(lead, job) == {"south": command}
    assert command in ccwf("admin", cluster.kits / "lead", "-c", "list_jobs").stdout

    cluster.stop("hub", "south")
    cluster.start("hub", "south")
    asks_for_approval(cluster, job)
    assert (lead.get_job_status(job), job_processes(cluster)) == ("SUBMITTED", [])
    assert not list(cluster.kits.glob(f"*/jobs/{job}"))

    cluster.stop("south")
    owner(cluster, f"approve_job {job[:8]}")
    cluster.start("south")
    assert lead.wait_for_job(job, PATIENCE).status == COMPLETED
    assert (cluster.kits / "south/jobs" / job / "imported").exists()
    shown = owner(cluster, f"show_job {job}")
    assert (shown["status"], shown["outcome"], len(shown["files"])) == ("finished", COMPLETED, 3)
    assert shown["log"]

    assert lead.wait_for_job(lead.submit_job(folder, {"lr": 0.2, "note": 1}), PATIENCE).status == COMPLETED
    beyond_numbers = lead.submit_job(folder, {"note": 2})
    assert "approve_job" in waiting_for(lead, beyond_numbers)["south"]
    lead.abort_job(beyond_numbers)


def test_a_rejection_reaches_the_submitter_and_outlasts_a_resume_and_a_deletion(cluster, lead, tmp_path):
    submitted = ccwf("submit", write_job(tmp_path, sites=PAIR), "--kit", cluster.kits / "lead")
    job = submitted.stdout.strip()
    assert "Job toy is queued: it waits for " in submitted.stderr
    asks_for_approval(cluster, job)
    owner(cluster, f"reject_job {job} no consent for this use")
    assert ending(lead, job) == (REFUSED, "south", "its owner rejected the job: no consent for this use")
    watched = ccwf("admin", cluster.kits / "lead", "-c", f"watch_job {job}", code=1)
    assert "failed at south: its owner rejected the job: no consent for this use" in watched.stderr
    assert "started" not in watched.stdout
    with policy(cluster, "south", code="any"):
        lead.resume_job(job)
        assert "approve_job" in waiting_for(lead, job)["south"]
        lead.abort_job(job)
    cluster.configure("south", policy={"code": "ask"})
    lead.delete_job(job)
    assert owner(cluster, f"show_job {job}")["decisions"][0]["reason"] == "no consent for this use"


def test_a_job_that_is_refused_before_its_submission_returns_says_so(cluster, lead, tmp_path, monkeypatch):
    submit = job_commands.submit
    monkeypatch.setattr(job_commands, "submit", lambda *given: lead.wait_for_job(submit(*given), PATIENCE).job_id)
    folder, kit = write_job(tmp_path, "# refused", sites=PAIR), cluster.kits / "lead"
    with policy(cluster, "south", code="builtin"):
        for command in (("submit", folder, "--kit", kit), ("admin", kit, "-c", f"submit_job {folder}")):
            assert "Job toy failed (at south): it refused the job" in ccwf(*command).stderr
    cluster.configure("south", policy={"code": "ask"})


def test_a_job_that_ends_while_its_site_is_away_is_cleared_there(cluster, lead, tmp_path):
    job = lead.submit_job(write_job(tmp_path, "# away", sites=["north", "west"]))
    asks_for_approval(cluster, job, "west")
    cluster.stop("west")
    lead.abort_job(job)
    lead.delete_job(job)
    cluster.start("west")
    later = lead.submit_job(write_job(tmp_path / "later", "# later", sites=["north", "west"]))
    asks_for_approval(cluster, later, "west")
    assert [each["job_id"] for each in owner(cluster, "list_jobs", "west")] == [later]
    assert len(list(cluster.kits.glob("west/waiting/*"))) == 1
    lead.abort_job(later)


def test_an_owner_drains_and_aborts_and_a_waiting_job_holds_up_no_other(cluster, lead, tmp_path):
    blocked = lead.submit_job(write_job(tmp_path, "# never approved", sites=PAIR))
    with Held(tmp_path / "held", rounds=3, held_round=2) as held:
        job = lead.submit_job(held.folder)
        asks_for_approval(cluster, job)
        owner(cluster, f"approve_job {job}")
        held.entered.wait(2)

        assert owner(cluster, "drain") == {"drained": True, "running": [job]}
        queued = lead.clone_job(job)
        assert waiting_for(lead, queued)["south"] == "drained by its owner"
        assert drained(lead) == ["south"]
        assert "connected, drained" in ccwf("admin", cluster.kits / "lead", "-c", "check_status").stdout
        owner(cluster, f"abort_job {job} it reads too much")
        assert owner(cluster, "drain --wait")["running"] == []
        assert ending(lead, job) == ("FINISHED:ABORTED", "south", "its owner aborted the job: it reads too much")
        assert not (cluster.kits / "south/jobs" / job / "models").exists()  # making them would load the job's code
        assert lead.get_job_status(queued) == "SUBMITTED"

        cluster.stop("hub")  # the next one has to hear of it from the site
        cluster.start("hub")
        cluster.daemons["hub"].says("south is connected")
        assert drained(lead) == ["south"]

        owner(cluster, "undrain")
        held.entered.wait(2)
        assert drained(lead) == []
        lead.abort_job(queued)
    assert lead.get_job_status(blocked) == "SUBMITTED"
    lead.abort_job(blocked)


def test_a_policy_that_changes_while_a_job_is_queued_is_the_one_that_counts(cluster, lead, tmp_path):
    cluster.connect("boss").disable_client("west")
    job = lead.submit_job(write_job(tmp_path, "# policy", sites=["north", "west"]))
    assert waiting_for(lead, job) == {"west": "disabled"}
    with policy(cluster, "north", code="ask"):
        cluster.configure("west", policy={"code": "any"})
        cluster.connect("boss").enable_client("west")
        asks_for_approval(cluster, job, "north")
        assert lead.get_job_status(job) == "SUBMITTED"
        cluster.configure("north", policy={"code": []})
        owner(cluster, "list_jobs", "north")
        assert ending(lead, job)[:2] == (REFUSED, "north")
    cluster.configure("west", policy={"code": "ask"})


def test_a_tolerant_job_starts_without_a_site_that_has_not_decided_and_takes_it_in_later(cluster, lead, tmp_path):
    endless = {"use": "swarm", "num_rounds": 100_000, "min_clients": 2}
    job = lead.submit_job(write_job(tmp_path, workflows=[endless], sites=list(cluster.sites)))
    asks_for_approval(cluster, job)
    assert set(waiting_for(lead, job)) == {"south", "west"}
    owner(cluster, f"approve_job {job}")
    rounds = (event.record for event in lead.follow(job, PATIENCE) if isinstance(event, RoundFinished))
    assert set(next(rounds).contributors) == set(PAIR)
    assert not (cluster.kits / "west/jobs" / job).exists()
    doing = {site["name"]: site["jobs"][0]["action"] for site in lead.get_system_info()["sites"]}
    assert doing["west"] == "waiting for its owner"

    owner(cluster, f"approve_job {job}", "west")
    assert any("west" in record.contributors for record in rounds)
    owner(cluster, f"reject_job {job} enough")
    assert any(record.absent.get("south") == "its owner rejected the job: enough" for record in rounds)
    lead.abort_job(job)
    assert "west takes no part while it waits (approval by its owner" in lead.wait_for_job(job).warnings[0]["message"]
