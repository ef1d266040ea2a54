"""A job of the shape that a hospital consortium runs: NVFlare's layout in HOCON, with a patched trainer as a command.

The comparison command runs the same folder on NVFlare.
"""

import os
import runpy
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ccwf
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, run
from tests.support.same_model import tensor_digest

JOB = Path(__file__).parents[2] / "integrations" / "nvflare" / "cases" / "2.7.2" / "lightning-consortium"
SITES = ("north", "south")
PATIENCE = 500
BEFORE_FIT = "        trainer.fit("
GATE = """\
        if (site, received.current_round) == ("south", 2) and os.path.exists({gate!r}):
            Path({gate!r}).read_bytes()
"""
FILTER = """task_result_filters = [{
  tasks = ["train"]
  filters = [{ path = "nvflare.app_common.filters.percentile_privacy.PercentilePrivacy", args { gamma = 0.001 } }]
}]"""


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def finished(admin, job, directory):
    admin.wait_for_job(job, PATIENCE)
    admin.download_job_result(job, directory)
    result = ccwf.JobResult.load(directory)
    assert (result.status, result.warnings) == (COMPLETED, [])
    return result


def test_it_ends_with_the_same_bytes_after_a_site_is_killed_and_restarted(tmp_path):
    gate = tmp_path / "gate"
    job = shutil.copytree(JOB, tmp_path / "job")
    replace_in(job / "app" / "custom" / "main.py", BEFORE_FIT, GATE.format(gate=str(gate)) + BEFORE_FIT)
    with Cluster(tmp_path / "cluster", SITES) as cluster:
        admin = cluster.start().connect()
        undisturbed = finished(admin, admin.submit_job(job), tmp_path / "undisturbed")
        os.mkfifo(gate)
        submitted = admin.submit_job(job)
        with gate.open("wb"):  # which waits until south is in its third round
            gate.unlink()
            cluster.stop("south", signal=signal.SIGKILL)
        cluster.start("south")
        disturbed = finished(admin, submitted, tmp_path / "disturbed")
    assert "south" in {event.get("site") for event in disturbed.events}
    for which in ("last", "best"):
        assert tensor_digest(disturbed.model(which)) == tensor_digest(undisturbed.model(which))


def test_it_runs_with_a_filter_and_with_code_behind_a_link(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    job = shutil.copytree(JOB, tmp_path / "jobs" / "swarm")
    (job / "app" / "custom").rename(tmp_path / "shared")
    (job / "app" / "custom").symlink_to("../../../shared")
    replace_in(job / "app" / "config" / "config_fed_client.conf", "task_result_filters = []", FILTER)
    run("simulate", job, "--sites", ",".join(SITES), "-w", tmp_path / "run", patience=PATIENCE)
    result = ccwf.JobResult.load(tmp_path / "run")
    initial = runpy.run_path(str(tmp_path / "shared" / "classifier.py"))["Classifier"](8).state_dict()
    moved = np.abs(result.model("last")["net.3.weight"] - initial["net.3.weight"].numpy())
    assert moved.max() == pytest.approx(4 * 22 * 0.001, rel=1e-4)  # rounds, steps in each, and gamma
    for site in SITES:
        written = {path.name.partition(".")[0] for path in (tmp_path / "run" / "sites" / site).rglob("*")}
        assert written >= {"last", "events"}  # Lightning's checkpoint, and TensorBoard's file
