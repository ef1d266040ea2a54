"""The heart-private example, on made-up records."""

import runpy
from pathlib import Path

import numpy as np

import ccwf
from ccwf.testing import run_job

FOLDER = Path(__file__).parents[2] / "jobs" / "heart-private"
task = runpy.run_path(str(FOLDER / "task.py"))
# The older half is ill.
ROWS = [
    f"{30 + i % 50},{i % 2},{1 + i % 4},{100 + i // 5},0,0,0,140,0,1,?,?,?,{2 * (i % 50 >= 25)}" for i in range(300)
]


def hospital(folder, rows, site="va"):
    (folder / f"processed.{site}.data").write_text("\n".join(rows))
    return ccwf.Context(site=site, data=folder)


def test_a_further_patient_changes_no_other_patients_gradient(tmp_path):
    weights = {"weight": np.ones(13), "bias": np.ones(1)}
    [(before, _)] = task["gradients"](weights, hospital(tmp_path, ROWS))
    [(after, _)] = task["gradients"](weights, hospital(tmp_path, ["999,1,1,999,999,1,1,999,1,99,?,?,?,0", *ROWS]))
    assert 150 < len(before["weight"]) < 250
    np.testing.assert_allclose(after["weight"][-len(before["weight"]) :], before["weight"])


def test_the_job_learns_and_no_cell_fails_it(tmp_path):
    for site in ("cleveland", "hungarian", "switzerland", "va"):
        hospital(tmp_path, [*ROWS, "old,1,7,130,0,0,0,140,0,1,?,?,?,1"], site)
    model = run_job(FOLDER, data=tmp_path, overrides={"dp_sgd.num_rounds": 5, "dp_sgd.lr": 1}).model()
    x, y = task["load"](hospital(tmp_path, ROWS))["test"]
    assert np.mean((task["logits"](model, x) > 0) == y) > 0.8
