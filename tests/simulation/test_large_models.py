"""Models that are large enough for shared memory, in real processes, whose engines use that memory again and again."""

import numpy as np

import ccwf

TASK = """
import numpy as np
import ccwf

def initial_model(ctx):
    return {"w": np.zeros(2**20 + 5, np.float32)}

def train(weights, ctx):
    assert (weights["w"] == ctx.round).all()
    for round, kept in ctx.cache.items():
        assert (kept == round).all(), f"the weights of round {round} have changed"
    if ctx.site == "keeps" and ctx.round >= 1:
        ctx.cache[ctx.round] = weights["w"]
    if ctx.site == "writes":
        weights["w"] += 1
        return ccwf.Result(weights=weights, examples=1)
    return ccwf.Result(weights={"w": weights["w"] + 1}, examples=1)
"""
JOB = """
name: large
model: task:initial_model
executor: {module: task}
workflows: [{use: swarm, num_rounds: 6}]
"""


def test_code_may_keep_or_change_its_weights_without_any_other_effect(tmp_path):
    job = tmp_path / "job"
    job.mkdir()
    (job / "task.py").write_text(TASK)
    (job / "job.yaml").write_text(JOB)
    result = ccwf.simulate(job, sites=["keeps", "writes"], workspace=tmp_path / "run")
    assert np.array_equal(result.model()["w"], np.full(2**20 + 5, 6, np.float32))
