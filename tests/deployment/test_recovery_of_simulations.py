"""`ccwf simulate --resume`."""

import json
import signal

import ccwf
from tests.deployment.cluster import SITES
from tests.end_to_end.harness import COMPLETED, files_in, run, started
from tests.support.faults import GatedJob
from tests.support.same_model import tensor_digest
from tests.support.undisturbed import undisturbed_hash

WORKFLOWS = {"use": "cyclic", "num_rounds": 2}, {"use": "swarm", "start_round": 2, "num_rounds": 8}


def test_a_simulation_is_resumed_after_a_failure_an_interrupt_and_a_kill(tmp_path):
    job, workspace = GatedJob(tmp_path, *WORKFLOWS, gates=["west-4", "west-6", "west-8"]), tmp_path / "run"
    simulate = "simulate", job.folder, "--sites", ",".join(SITES), "-w", workspace

    def result():
        return json.loads((workspace / "result.json").read_text())

    with started(*simulate) as command:
        with job.held_at("west-4") as pipe:
            pipe.write(b"fail")
        assert command.finish().returncode == 1
    first = result()
    assert "the scanner is unplugged" in first["error"]["message"]

    with started(*simulate, "--resume") as command, job.held_at("west-6"):
        command.send_signal(signal.SIGINT)
        assert command.finish().returncode == 130
    assert result()["status"] == "FINISHED:ABORTED"

    with started(*simulate, "--resume") as command, job.held_at("west-8"):
        command.note_descendants()
        command.kill()
        assert not command.survivors(within=10)
    assert "killed" in ccwf.JobResult.load(workspace).error["message"]

    run(*simulate, "--resume")
    last = result()
    assert (last["status"], last["error"], last["job_id"]) == (COMPLETED, None, first["job_id"])
    assert last["workflows"][0] == first["workflows"][0]
    assert [entry["round"] for entry in last["workflows"][1]["rounds"]] == list(range(2, 10))
    assert [event["kind"] for event in last["events"]] == ["resumed"] * 3
    assert last["models"]["last"]["sites"] == list(SITES)
    assert tensor_digest(ccwf.JobResult.load(workspace).model()) == undisturbed_hash(*WORKFLOWS)
    assert {times for (_, round), times in job.trained().items() if round < 3} == {1}
    assert "has completed" in run(*simulate, "--resume", code=2).err


def test_a_resume_of_another_job_is_refused_with_the_difference(tmp_path):
    job, workspace = GatedJob(tmp_path, {"use": "swarm"}), tmp_path / "run"
    simulate = "simulate", job.folder, "-w", workspace
    assert "no run to resume" in run(*simulate, "--resume", code=2).err
    run(*simulate, "--sites", "a,b", "--set", "size=-1", code=1)
    before = files_in(workspace / "sites"), (workspace / "result.json").read_bytes()

    with (job.folder / "stateful.py").open("a") as code:
        code.write("# edited\n")
    (job.folder / "notes.txt").write_text("new")
    refusal = run(*simulate, "--resume", "--sites", "a,c", "--set", "size=5", code=2).err
    for difference in ("stateful.py has changed", "notes.txt is new", "the sites were a", "was -1, and is now 5"):
        assert difference in refusal
    assert (files_in(workspace / "sites"), (workspace / "result.json").read_bytes()) == before
