"""The comparison with Flower notices each way in which two runs can differ."""

import json
import math
import runpy

import numpy as np
import pytest

from tests.benchmarks.flower.compare import APPS, CASES, FLOAT64, NODES, Mismatch, differences, within

METRICS = {"train": {"1": {"loss": 0.5, "counts": [1, 2]}}}
WEIGHTS = np.ones(4)


def written(folder, weights=WEIGHTS, metrics=METRICS, table="1,2\n"):
    folder.mkdir()
    np.savez(folder / "model.npz", w=weights)
    (folder / "metrics.json").write_text(json.dumps(metrics))
    if table:
        (folder / "table.csv").write_text(table)
    return {path.name: path for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({}, True),
        ({"weights": WEIGHTS + 1e-15}, True),
        ({"weights": np.array([1, 1, 1, 1 - 1e-9])}, False),
        ({"weights": np.array([1, 1, 1, math.nan])}, False),
        ({"metrics": {"train": {"1": {"loss": 0.5, "counts": [1, 3]}}}}, False),
        ({"metrics": {"train": {"1": {"loss": math.nan, "counts": [1, 2]}}}}, False),
    ],
)
def test_only_rounding_is_within_the_limits(tmp_path, change, same):
    assert within(differences(written(tmp_path / "a"), written(tmp_path / "b", **change)), FLOAT64) == same


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights": np.ones(4, np.float32)}, "float32"),
        ({"weights": np.ones(1)}, r"\(1,\) on ccwf"),
        ({"metrics": {"train": {}}}, "only one run has /train/1/counts"),
        ({"table": "1,3\n"}, "table.csv differs"),
        ({"table": None}, "did not return table.csv"),
    ],
)
def test_another_form_is_named(tmp_path, change, cause):
    with pytest.raises(Mismatch, match=cause):
        differences(written(tmp_path / "a"), written(tmp_path / "b", **change))


def test_every_app_is_compared():
    assert {case.folder for case in CASES.values()} == {path.parent.name for path in APPS.glob("*/pyproject.toml")}


def test_the_secagg_app_has_the_data_from_which_its_limits_are_derived():
    task = runpy.run_path(str(APPS / "secagg/secagg_app/task.py"))
    shares = [task["partition"]({"partition-id": index, "num-partitions": NODES})[0] for index in range(NODES)]
    assert sum(map(len, shares)) == 1500
    assert sum(array.size for array in task["first_model"]()) == 650
    for pixels in (*shares, task["held_out"]()[0]):
        inputs = np.column_stack([pixels, np.ones(len(pixels))])
        assert np.linalg.eigvalsh(inputs.T @ inputs / len(inputs)).max() < 4 / 0.3
