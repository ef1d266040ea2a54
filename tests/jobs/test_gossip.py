"""The gossip example, run as a job."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ccwf

JOB = Path(__file__).parents[2] / "jobs" / "gossip"

# The model counts the rounds that it was trained for. site-4 dies before its first turn to hold the checkpoint.
COUNTING_TASK = """
import os
import signal

import ccwf


def initial_model(ctx):
    return {"rounds": 0.0}


def train(weights, ctx):
    if (ctx.site, ctx.round) == ("site-4", 3):
        os.kill(os.getpid(), signal.SIGKILL)
    return ccwf.Result(weights={"rounds": weights["rounds"] + 1})


def evaluate(weights, ctx):
    return ccwf.Result()
"""


@pytest.mark.parametrize("sites", [2, 5])
def test_a_sites_model_learns_the_classes_that_only_others_have(tmp_path: Path, sites: int) -> None:
    result = ccwf.simulate(JOB, workspace=tmp_path, overrides={"job.sites": sites})

    assert result.status == "FINISHED:COMPLETED", result.error
    rounds = result.workflows[0]["rounds"]
    assert [entry["round"] for entry in rounds] == list(range(30))
    assert all(list(entry["contributors"]) == result.sites and entry["aggregator"] is None for entry in rounds)
    assert all(rounds[-1]["scores"][site]["metrics"]["accuracy"] > 0.8 for site in result.sites)
    assert np.any(result.model("last")["weight"])


def test_a_tolerant_job_goes_on_from_its_checkpoint_when_a_site_is_killed(tmp_path: Path) -> None:
    job = shutil.copytree(JOB, tmp_path / "job")
    (job / "task.py").write_text(COUNTING_TASK)

    result = ccwf.simulate(
        job, workspace=tmp_path / "run", overrides={"gossip.min_clients": 3, "gossip.num_rounds": 10}
    )

    assert result.status == "FINISHED:COMPLETED", result.error
    rounds = result.workflows[0]["rounds"]
    assert [entry["round"] for entry in rounds] == list(range(10))
    assert "site-4" in rounds[-1]["absent"]
    assert result.model("last")["rounds"] == 10
