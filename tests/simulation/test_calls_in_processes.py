"""`call` between real processes, in a job that has no model and nothing to train or evaluate."""

import pytest

import ccwf
from tests.sandbox import needs

JOB = """
executor: {module: task}
workflows: [{use: "asking:Ask", name: ask}]
"""
TASK = """
import numpy as np
import ccwf

def change(value, ctx):
    value["array"][0] = np.nan
    ctx.state["kept"] = value["array"] + 2
    swapped = value["array"].astype(">f8")
    return {"examples": 10, "swapped": swapped, "strided": swapped[::2], "model": ccwf.Model(value["model"])}

def last(value, ctx):
    ctx.log("last", ctx.state["kept"][-1] + value["w"][-1])
    return {"examples": 10}
"""
WORKFLOW = """
import numpy as np
import ccwf

class Client(ccwf.ClientSideController):
    async def run(self):
        if self.site == self.sites[0]:
            array = np.arange(2.0**22)  # large enough for shared memory on the way in, and for a file on the way out
            result = await self.call("change", {"array": array, "model": ccwf.Model({"w": array + 1})}, 0)
            assert array[0] == 0 and np.isnan(result["swapped"][0])
            assert (result["swapped"] == array)[1:].all() and (result["strided"] == array[::2])[1:].all()
            assert ((await result["model"].weights())["w"] == array + 1).all()
            await self.call("last", result["model"], 0)

class Ask(ccwf.ServerSideController):
    client = Client
"""


@pytest.mark.parametrize(
    ("backend", "sandbox"),
    [("processes", False), ("pool", False), pytest.param("processes", True, marks=needs.bubblewrap)],
)
def test_large_arrays_and_models_cross_in_both_directions(tmp_path, backend, sandbox):
    job = tmp_path / "job"
    job.mkdir()
    for name, text in {"job.yaml": JOB, "task.py": TASK, "asking.py": WORKFLOW}.items():
        (job / name).write_text(text)
    policy = tmp_path / "settings.yaml"
    policy.write_text(f"sandbox: {str(sandbox).lower()}\npolicy: {{min_examples: 10}}")
    result = ccwf.simulate(job, workspace=tmp_path / "run", backend=backend, policy=policy)
    assert result.error is None
    assert [row["value"] for row in result.metrics() if row["metric"] == "last"] == [2**23 + 1]
