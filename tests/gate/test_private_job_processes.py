"""What a private job's first model and workflow can see of the data, with a process for each site."""

import subprocess
import sys

from ccwf.testing import run_job

TASK = """
import os
import numpy as np
import ccwf

SCALER = {}

class Count(ccwf.ServerSideController):
    def privacy_cost(self):
        return ccwf.PrivacyCost(1, 1e-5)

    class client(ccwf.ClientSideController):
        async def run(self):
            await self.private_sum("n", "gradients", None, shapes=None, clip=1, rho=0.01)

def model(ctx):
    return {"w": np.zeros(1), "mean": np.array([SCALER.get("mean", 0)])}

def gradients(weights, ctx):
    if ctx.params["fail"]:
        raise ValueError(f"the mean is {(ctx.data / 'mean.txt').read_text()}")
    SCALER["mean"] = 57
    yield from ()
"""
JOB = """
sites: 2
model: task:model
executor: {module: task}
params: {fail: false}
workflows:
  - {use: "task:Count"}
  - {use: dp_sgd, epsilon: 1, lr: 1}
"""


def write(folder):
    for name, text in (("job/task.py", TASK), ("job/job.yaml", JOB), ("data/mean.txt", "57")):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder / "job"


def test_what_a_sum_has_left_in_a_modules_variable_does_not_reach_a_later_first_model(tmp_path):
    assert run_job(write(tmp_path)).model()["mean"] == [0]


def test_a_simulation_prints_the_cause_of_a_failed_sum_and_keeps_it_out_of_its_results(tmp_path):
    options = ("--data", tmp_path / "data", "-w", tmp_path / "run", "--set", "params.fail=true")
    done = subprocess.run([sys.executable, "-m", "ccwf", "simulate", write(tmp_path), *options], capture_output=True)
    assert b"ValueError: the mean is 57 (task.py:21)" in done.stderr
    assert not [name for name in ("result.json", "report.html") if "mean is" in (tmp_path / "run" / name).read_text()]


GUARDED = """
import os, pathlib, sys
from ccwf import Error
from ccwf.sandbox.data_guard import DataGuard

root = pathlib.Path(sys.argv[1])
DataGuard().install(root, root / "job")  # which holds the job too, and so stays open
guard = DataGuard()
guard.install(root / "data", root / "job")
(root / "link").symlink_to(root / "data")
data = root / "data"
for read in (lambda: open(root / "link/mean.txt"), lambda: os.listdir(data), lambda: os.scandir(data)):
    with guard.lifted():
        read()
    try:
        read()
    except Error:
        print("refused")
(root / "data.txt").write_text("")
"""


def test_the_data_can_be_opened_only_while_the_guard_is_lifted(tmp_path):
    write(tmp_path)
    done = subprocess.run([sys.executable, "-c", GUARDED, tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["refused"] * 3
