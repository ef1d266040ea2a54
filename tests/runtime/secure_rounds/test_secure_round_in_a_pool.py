"""Secure rounds in a pool, where nothing is masked."""

import ccwf
from ccwf.controllers import Swarm
from tests.support.federation import run_job

TASK = """
import numpy as np
import ccwf

def model(ctx):
    return {"w": np.zeros(30_000, np.float32), "steps": np.array(0)}

def train(weights, ctx):
    rank = ctx.sites.index(ctx.site)
    change = np.random.default_rng([rank, ctx.round]).normal(size=30_000).astype(np.float32)
    return ccwf.Result(weights={"w": weights["w"] + change, "steps": weights["steps"] + rank}, examples=rank)
"""
JOB = """
sites: [a, b, c, d]
secure: true
model: task:model
executor: {module: task}
workflows:
  - {use: swarm, num_rounds: 2, strategy: fedadam}
"""


def test_a_pool_has_the_bytes_of_sites_that_mask(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "task.py").write_text(TASK)
    (job / "job.yaml").write_text(JOB)
    pooled = ccwf.simulate(job, workspace=tmp_path / "run", backend="pool").model()
    exec(TASK, code := {})
    swarm = Swarm(num_rounds=2, strategy="fedadam")
    masked = run_job(swarm, sites="abcd", model=code["model"], train=code["train"], secure=True).model()
    assert {name: array.tobytes() for name, array in pooled.items()} == {n: a.tobytes() for n, a in masked.items()}
