"""Real daemons are killed with SIGKILL, and their connections cut. Each job has transfers on both routes."""

import json
import threading
import types
from contextlib import ExitStack

import pytest

import ccwf
from ccwf.supervision.attendance.setbacks import MAX_SETBACKS
from ccwf.tensors.packed import CHUNK
from tests.deployment.cluster import SITES
from tests.end_to_end.harness import COMPLETED, PATIENCE
from tests.support.faults import FaultyCluster, GatedJob
from tests.support.same_model import tensor_digest
from tests.support.undisturbed import undisturbed_hash

LARGE = CHUNK // 2 + 1  # float32 values: three chunks


def follow_until(admin, job, kind, **fields):
    for event in admin.follow(job, PATIENCE):
        if type(event).__name__ == kind and all(getattr(event, name) == value for name, value in fields.items()):
            return
    raise AssertionError(f"the job ended with no {kind} of {fields}: {event}")


def finished(admin, job, directory):
    admin.wait_for_job(job, PATIENCE)
    admin.download_job_result(job, directory)
    result = result_in(directory)
    result.last = result.models["last"] and tensor_digest(ccwf.JobResult.load(directory).model())
    return result


def result_in(directory):
    result = types.SimpleNamespace(**json.loads((directory / "result.json").read_text()))
    result.rounds, result.kinds = result.workflows[0]["rounds"], [event["kind"] for event in result.events]
    return result


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultyCluster(tmp_path_factory.mktemp("cluster"), "both") as cluster:
        yield cluster.start()


def test_a_link_that_is_cut_at_the_start_in_a_transfer_on_each_route_and_at_the_end_costs_no_work(cluster, tmp_path):
    def mend_once_missed(site):
        cluster.daemons[site].says("cannot reach the server")
        cluster.mend(site)
        cluster.daemons[site].says("is connected")

    def cut_within_update(site, round, link):
        was_cut = threading.Event()
        with job.held_at(f"{site}-{round}"):  # the next bytes are those of its update
            link.after(2 * LARGE, lambda: (cluster.cut(site), was_cut.set()))
        assert was_cut.wait(PATIENCE)
        mend_once_missed(site)

    workflow, admin = {"use": "swarm", "num_rounds": 5}, cluster.connect()
    job = GatedJob(tmp_path, workflow, gates=["configured-3", "south-0", "west-3"], size=LARGE)
    id = admin.submit_job(job.folder)
    with job.held_at("configured-3"):
        cluster.cut("north")
    mend_once_missed("north")
    cut_within_update("south", 0, cluster.uplinks["south"])
    cut_within_update("west", 3, cluster.lanes["west"])  # north aggregates for the second time, so that lane is open
    follow_until(admin, id, "RoundFinished", round=4)
    cluster.cut("south")
    mend_once_missed("south")
    result = finished(admin, id, tmp_path / "out")
    assert (result.status, result.kinds) == (COMPLETED, [])
    assert (result.last, result.models["last"]["sites"]) == (undisturbed_hash(workflow, size=LARGE), list(SITES))
    assert set(job.trained().values()) == {1}


def test_a_tolerant_job_goes_on_without_a_daemon_that_dies_in_each_training_step(cluster, tmp_path):
    job = GatedJob(tmp_path, {"use": "swarm", "num_rounds": 1, "min_clients": 2}, size=10)
    job.add_gate("west-0")
    admin = cluster.connect()
    id = admin.submit_job(job.folder)
    for _ in range(MAX_SETBACKS + 1):
        with job.held_at("west-0"):
            cluster.kill("west")
        job.add_gate("west-0")
        cluster.start("west")
    result = finished(admin, id, tmp_path / "out")
    assert (result.status, result.kinds) == (COMPLETED, ["site_restarted"] * MAX_SETBACKS + ["site_lost"])
    assert "it restarted, and it has interrupted the job" in result.rounds[0]["absent"]["west"]


@pytest.fixture(scope="module")
def restarts(cluster, tmp_path_factory):
    """One strict job outlives the death of a site, of the server, and of all. Another waits in the queue."""
    directory, workflow = tmp_path_factory.mktemp("restarts"), {"use": "swarm", "num_rounds": 7}
    job = GatedJob(directory / "first", workflow, gates=["west-1", "west-3", "west-5"])
    queued = GatedJob(directory / "queued", {"use": "cyclic"})
    admin = cluster.connect()
    id, queued_id = admin.submit_job(job.folder), admin.submit_job(queued.folder)
    with job.held_at("west-1"):
        cluster.uplinks["west"].linger()
        cluster.kill("west")
    cluster.start("west")
    with job.held_at("west-3"):
        cluster.kill("hub")
        cluster.start("hub")
        status_of_queued = admin.get_job_status(queued_id)
    with job.held_at("west-5"):
        cluster.kill("hub", *SITES)
    cluster.start()
    return types.SimpleNamespace(
        result=finished(admin, id, directory / "out"),
        queued=(status_of_queued, admin.wait_for_job(queued_id, PATIENCE).status),
        trained=job.trained(),
        expected=undisturbed_hash(workflow),
    )


def test_a_site_that_restarts_while_its_old_connection_lingers_rejoins(restarts):
    assert (restarts.result.kinds[0], restarts.result.events[0]["site"]) == ("site_restarted", "west")
    assert "site_lost" not in restarts.result.kinds
    assert [restarts.trained[site, 1] for site in SITES] == [1, 1, 2]


def test_a_restarted_server_keeps_the_queue_and_goes_on_without_training_again(restarts):
    assert restarts.queued == ("SUBMITTED", COMPLETED)
    assert [restarts.trained[site, 3] for site in SITES] == [1, 1, 1]


def test_after_every_machine_was_killed_the_job_ends_with_the_same_bytes(restarts):
    assert restarts.result.kinds.count("server_restarted") == 2
    assert [entry["round"] for entry in restarts.result.rounds] == list(range(7))
    assert (restarts.result.last, restarts.result.models["last"]["sites"]) == (restarts.expected, list(SITES))


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """Three jobs share one wait for north, the starting site, which dies in round 3 and comes back much later."""
    directory, common = tmp_path_factory.mktemp("outage"), {"num_rounds": 10, "max_status_report_interval": 10}
    strict, gates = {"use": "swarm"} | common, ["north-3", "south-5", "configured-4"]
    jobs = {
        "strict": GatedJob(directory / "strict", strict, gates=gates[:1]),
        "swarm": GatedJob(directory / "swarm", {"use": "swarm", "min_clients": 2} | common, gates=gates),
        "cyclic": GatedJob(directory / "cyclic", {"use": "cyclic", "min_clients": 2} | common, gates=gates),
    }
    with FaultyCluster(directory, "relay") as cluster:
        for site in SITES:
            cluster.configure(site, max_jobs=3, listen=None if site == "south" else "127.0.0.1:0")
        admin = cluster.start().connect()
        ids = {name: admin.submit_job(job.folder) for name, job in jobs.items()}
        with ExitStack() as held:
            for name, job in jobs.items():
                held.enter_context(job.held_at("north-3"))
                follow_until(admin, ids[name], "RoundFinished", round=2)
            cluster.kill("north")
        results = {"failed": finished(admin, ids["strict"], directory / "failed")}
        with jobs["swarm"].held_at("south-5"), jobs["cyclic"].held_at("south-5"):
            cluster.start("north")
            assert admin.resume_job(ids["strict"]) == ids["strict"]
            with jobs["swarm"].held_at("configured-4"), jobs["cyclic"].held_at("configured-4"):
                pass
        results |= {name: finished(admin, id, directory / f"out-{name}") for name, id in ids.items()}
        with pytest.raises(ccwf.Error, match="has completed, and has no rounds left"):
            admin.resume_job(ids["strict"])
    return types.SimpleNamespace(**results, trained=jobs["strict"].trained(), expected=undisturbed_hash(strict))


def test_a_strict_job_fails_naming_a_dead_site_and_closes_no_round_without_it(outage):
    assert outage.failed.status == "FINISHED:ABNORMAL"
    assert (outage.failed.error["site"], outage.failed.error["round"]) == ("north", 3)
    assert [list(entry["contributors"]) for entry in outage.failed.rounds] == [list(SITES)] * 3


def test_resume_job_goes_on_from_the_last_committed_round(outage):
    assert (outage.strict.status, outage.strict.error, outage.strict.kinds) == (COMPLETED, None, ["resumed"])
    assert outage.strict.rounds[:3] == outage.failed.rounds
    assert {round for (_, round), times in outage.trained.items() if times > 1} == {3}
    assert outage.strict.last == outage.expected


@pytest.mark.parametrize("kind", ["swarm", "cyclic"])
def test_a_tolerant_job_waits_once_lists_the_absent_site_and_takes_it_back(outage, kind):
    result = getattr(outage, kind)
    assert result.kinds == ["site_lost", "site_returned"]
    assert all("max_status_report_interval" in entry["absent"]["north"] for entry in result.rounds[3:5])
    assert list(result.rounds[-1]["contributors"]) == result.models["last"]["sites"] == list(SITES)


def test_others_take_over_from_the_aggregator_the_starting_site_and_the_holder_of_a_cycles_model(outage):
    assert (outage.swarm.rounds[0]["aggregator"], outage.swarm.rounds[3]["aggregator"]) == ("north", "west")
    for result in (outage.swarm, outage.cyclic):
        assert result.status == COMPLETED
        assert [entry["round"] for entry in result.rounds] == list(range(10))
        assert list(result.rounds[3]["contributors"]) == ["south", "west"]
