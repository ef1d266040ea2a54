"""A Keras job in NVFlare's layout, on Keras's JAX backend."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import ccwf
from ccwf.tensors.model_files import read_entries
from tests.end_to_end.harness import run

JOB = Path(__file__).with_name("keras_job")
READ_IN_KERAS = """
import json, sys
from net import Net, points
model = Net()
model.build((None, 3))
model.load_weights(sys.argv[1])
x, y = points("site-2")
accuracy = (model.predict(x, verbose=0).argmax(axis=1) == y).mean()
print(json.dumps([float(accuracy), [array.tolist() for array in model.get_weights()]]))
"""


def test_it_trains_by_layers_and_keras_reads_its_files(tmp_path):
    env = os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    run("simulate", JOB, "-n", 2, "-w", tmp_path / "run", env=env, patience=600)
    result = ccwf.JobResult.load(tmp_path / "run")
    models = tmp_path / "run" / "sites" / "site-1" / "models"
    assert {path.name for path in models.glob("*.h5")} == {"tf_model.weights.h5", "best_tf_model.weights.h5"}
    buffers = [tensor.name for tensor in read_entries(models / "last.safetensors").tensors if tensor.buffer]
    assert buffers == ["batch_normalization_nvf_2", "batch_normalization_nvf_3"]

    reading = ["-c", READ_IN_KERAS, models / "best_tf_model.weights.h5"]
    printed = run(*reading, program=sys.executable, cwd=JOB / "app" / "custom", env=env, patience=600).out
    accuracy, weights = json.loads(printed)
    np.testing.assert_equal([np.array(array, np.float32) for array in weights], list(result.model("best").values()))
    training = result.workflows[0]
    assert training["rounds"][training["best"]["round"]]["scores"]["site-2"]["metrics"] == {
        "accuracy": pytest.approx(accuracy)
    }
    assert accuracy > 0.8
    assert result.warnings == []
