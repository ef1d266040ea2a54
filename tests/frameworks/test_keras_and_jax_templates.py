"""Each template trains as `ccwf new` writes it, and its model scores in its own framework what the result says."""

import os
import re
import sys

import numpy as np
import pytest

from tests.end_to_end.harness import run
from tests.frameworks.templates import ROWS, TrainedTemplate

NO_BACKEND = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
# Follows the README's lines, in a process of its own, since Keras takes one backend for good.
SCORE_IN_KERAS = """
import sys, keras, pandas
for site in sys.argv[1:]:
    table = pandas.read_csv(f"../data/{site}/test.csv")
    model.compile(loss=model.loss, metrics=["accuracy"])
    x = scaled(table[job["params"]["features"]].to_numpy(), {"moments": moments})
    print("scored", keras.backend.backend(), model.evaluate(x, table["ill"], verbose=0)[1])
"""


@pytest.mark.parametrize("backend", [None, "torch"])
def test_keras(tmp_path, backend):
    env = NO_BACKEND | {"KERAS_HOME": str(tmp_path)} | ({"KERAS_BACKEND": backend} if backend else {})
    trained = TrainedTemplate("keras", tmp_path, env=env)
    (trained.job / "runs").mkdir()
    (trained.job / "runs" / "job").symlink_to(trained.result.directory)
    (usage,) = re.findall(r"(?s)```python\n(.*?)```", (trained.job / "README.md").read_text())
    printed = run("-c", usage + SCORE_IN_KERAS, *ROWS, program=sys.executable, cwd=trained.job, env=env, patience=600)
    scored = re.findall(r"scored (\w+) (\S+)", printed.out)
    assert [float(accuracy) for _, accuracy in scored] == [pytest.approx(trained.reported(s)["accuracy"]) for s in ROWS]
    assert all(float(accuracy) > 0.8 and used == (backend or used) for used, accuracy in scored)
    assert trained.result.warnings == []


def test_jax(tmp_path):
    import jax

    trained = TrainedTemplate("jax", tmp_path)
    model = trained.result.model("best")
    for site in ROWS:
        x, y = trained.test_rows(site, model)
        hidden = jax.nn.relu(jax.numpy.asarray(x) @ model["hidden.kernel"] + model["hidden.bias"])
        predicted = np.asarray(hidden @ model["output.kernel"] + model["output.bias"]).argmax(axis=1)
        assert trained.reported(site)["accuracy"] == np.mean(predicted == y) > 0.8
    assert trained.result.warnings == []
