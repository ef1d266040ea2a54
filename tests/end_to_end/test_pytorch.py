import json
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from safetensors import safe_open

import ccwf
from tests.end_to_end.harness import COMPLETED, write_job

CODE = """
    def initial_model(ctx):
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
        torch.nn.init.zeros_(model[0].weight)
        model.register_buffer("scale", torch.ones(2, dtype=torch.bfloat16))
        return model

    def train(weights, ctx):
        import torch

        model, step = initial_model(ctx), {"site-1": 1, "site-2": 5}[ctx.site]
        model.load_state_dict({name: torch.tensor(value.astype(np.float32)) for name, value in weights.items()})
        model(torch.ones(4, 3))
        with torch.no_grad():
            model[0].weight += step
            model.scale += step
        tensors = model.state_dict(keep_vars=True)  # so the parameters still require gradients
        examples = torch.tensor(3 if ctx.site == "site-1" else 1)
        return ccwf.Result(weights=tensors, examples=examples, metrics={"loss": model[0].weight.mean()})
"""


@pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
def test_a_module_is_a_model_and_tensors_are_weights_counts_and_metrics(tmp_path):
    result = ccwf.simulate(write_job(tmp_path, CODE, [{"use": "swarm", "num_rounds": 2}]), workspace=tmp_path / "run")
    assert (result.status, result.error) == (COMPLETED, None)
    last = result.model()
    np.testing.assert_array_equal(last["0.weight"], np.full((2, 3), 4, np.float32), strict=True)
    np.testing.assert_array_equal(last["1.num_batches_tracked"], np.array(2, np.int64), strict=True)
    assert (last["scale"].dtype.name, last["scale"].tolist()) == ("bfloat16", [5, 5])
    contribution = result.workflows[0]["rounds"][0]["contributors"]["site-2"]
    assert (contribution["examples"], contribution["metrics"]) == (1, {"loss": 5})


SCRIPT = """
import numpy as np
import ccwf.client as flare

def initial_model(ctx):
    return {"z": np.zeros(1), "layer._extra_state": None, "a": np.zeros(1)}

if __name__ == "__main__":
    flare.init()
    while flare.is_running():
        z, state, a = flare.receive().params.values()
        flare.send(flare.FLModel(params=[z + 1, {"calls": [*(state or {"calls": []})["calls"], "train"]}, a + 2]))
"""


def test_a_command_gets_extra_state_and_may_answer_with_a_list(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "fit.py").write_text(SCRIPT)
    executor = {"command": f"{sys.executable} fit.py"}
    workflows = [{"use": "swarm", "num_rounds": 2}]
    (job / "job.yaml").write_text(
        json.dumps({"model": "fit:initial_model", "executor": executor, "workflows": workflows})
    )
    result = ccwf.simulate(job, workspace=tmp_path / "run")
    assert list(result.model().items()) == [("z", 2), ("layer._extra_state", {"calls": ["train"] * 2}), ("a", 4)]
    with safe_open(tmp_path / "run/sites/site-2/models/last.safetensors", "numpy") as file:
        origin = json.loads(file.metadata()["ccwf"])
    assert [origin[key] for key in ("job", "round", "bundle")] == [result.job_id, 1, result.provenance["bundle"]]
