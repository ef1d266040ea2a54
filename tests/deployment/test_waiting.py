"""`wait_for_sites` with real daemons: the queue, the sites' places, a script's variables, and what an admin is told.

It is one story, since each outage costs a report interval. tests/supervision/test_wait_for_sites.py has the rules.
"""

import os

from ccwf.protocol.events import WAITING_FOR_SITES, Notice
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job
from tests.support.faults import FaultyCluster

SCRIPT = """
import sys
import ccwf.client as flare

flare.init()
site = flare.get_site_name()
kept = flare.state if site == "north" else {}
while flare.is_running():
    params = flare.receive().params
    kept["steps"] = steps = kept.get("steps", 0) + 1
    if steps == 2 and site == "south":
        with open(sys.argv[1]) as gate:
            gate.read()
    flare.send(flare.FLModel(params={"w": params["w"] + steps}, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
"""
MODEL = "def initial_model(ctx): return {'w': np.zeros(1)}"
UPLINK = "the server's own network connection is the likely cause"


def test_a_script_goes_on_exactly_after_an_outage_a_restart_of_the_server_and_another_job(tmp_path, caplog):
    """north keeps its count in `state`, and loses its process to the other job. south has only a variable."""
    os.mkfifo(gate := tmp_path / "gate")
    workflow = {"use": "swarm", "num_rounds": 4, "max_status_report_interval": 10}
    keys = {"executor": {"script": "train.py", "args": str(gate)}, "sites": ["north", "south"], "wait_for_sites": 600}
    folder = write_job(tmp_path, MODEL, [workflow], **keys)
    (folder / "train.py").write_text(SCRIPT)
    small = write_job(tmp_path / "other", workflows=[{"use": "swarm", "num_rounds": 1}], sites=["north", "west"])

    with FaultyCluster(tmp_path, "relay") as cluster:
        admin = cluster.start().connect()
        job = admin.submit_job(folder)
        events = admin.follow(job)
        with gate.open("w"):
            other = admin.submit_job(small)
            cluster.cut("north")
            cluster.cut("south")
            next(event for event in events if isinstance(event, Notice) and event.kind == WAITING_FOR_SITES)
        cluster.kill("hub")
        cluster.start("hub")
        meta = admin.get_job_meta(job)
        assert (meta["status"], set(meta["waiting_for"])) == ("SUBMITTED", {"north", "south"})

        cluster.mend("north")
        assert admin.wait_for_job(other, PATIENCE).status == COMPLETED
        assert admin.get_job_meta(job)["waiting_for"] == {"south": "not connected"}
        cluster.mend("south")
        list(events)

        assert admin.wait_for_job(job, PATIENCE).status == COMPLETED
        result = admin.download_job_result(job, tmp_path / "out")
    assert (result.model()["w"].tolist(), result.warnings) == ([1 + 2 + 3 + 4], [])
    assert [event["site"] for event in result.events if event["kind"] == "site_restarted"] == ["north"]
    (told,) = [line for line in caplog.messages if f"job {job} waits for sites" in line]  # and not once it was over
    assert UPLINK in told
