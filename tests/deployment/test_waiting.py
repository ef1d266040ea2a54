"""`wait_for_sites` with real daemons: the queue, the sites' places, and a script's variables."""

import os

import pytest

import ccwf
from tests.deployment.cluster import SITES
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job
from tests.support.faults import FaultyCluster, GatedJob
from tests.support.same_model import tensor_digest
from tests.support.undisturbed import undisturbed_hash

QUICK = {"max_status_report_interval": 10}
SCRIPT = """
import sys
import ccwf.client as flare

steps = 0
flare.init()
while flare.is_running():
    params = flare.receive().params
    steps += 1
    if steps == 2 and flare.get_site_name() == "south":
        with open(sys.argv[1]) as gate:
            gate.read()
    flare.send(flare.FLModel(params={"w": params["w"] * 0 + steps}, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
"""
MODEL = "def initial_model(ctx): return {'w': np.zeros(1)}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultyCluster(tmp_path_factory.mktemp("waiting"), "relay") as cluster:
        yield cluster.start()


def finished(admin, job, directory):
    assert admin.wait_for_job(job, PATIENCE).status == COMPLETED
    admin.download_job_result(job, directory)
    return ccwf.JobResult.load(directory)


def test_a_script_keeps_its_variables_through_an_outage_and_a_restart_of_the_server(cluster, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    keys = {"executor": {"script": "train.py", "args": str(gate)}, "sites": ["north", "south"], "wait_for_sites": 600}
    folder = write_job(tmp_path, MODEL, [{"use": "swarm", "num_rounds": 4} | QUICK], **keys)
    (folder / "train.py").write_text(SCRIPT)
    admin = cluster.connect()
    job = admin.submit_job(folder)
    with gate.open("w"):
        cluster.cut("north")
        cluster.cut("south")
        assert "the server's own network connection" in cluster.daemons["hub"].says("waits for sites")
    cluster.kill("hub")
    cluster.start("hub")
    meta = admin.get_job_meta(job)
    assert (meta["status"], set(meta["waiting_for"])) == ("SUBMITTED", {"north", "south"})
    cluster.mend("north")
    cluster.mend("south")
    result = finished(admin, job, tmp_path / "out")
    assert (result.model()["w"].tolist(), result.warnings) == ([4], [])


def test_another_job_gets_the_places_of_a_waiting_one_which_then_ends_with_the_same_bytes(cluster, tmp_path):
    workflow = {"use": "swarm", "num_rounds": 4}
    waiting = GatedJob(tmp_path / "first", workflow | QUICK, gates=["west-2"], sites=list(SITES), wait_for_sites=600)
    admin = cluster.connect()
    job = admin.submit_job(waiting.folder)
    with waiting.held_at("west-2"):
        other = admin.submit_job(write_job(tmp_path, sites=["north", "south"]))
        cluster.kill("west")
    assert admin.wait_for_job(other, PATIENCE).status == COMPLETED
    assert admin.get_job_meta(job)["waiting_for"]["west"] == "not connected"
    cluster.start("west")
    assert tensor_digest(finished(admin, job, tmp_path / "out").model()) == undisturbed_hash(workflow)
