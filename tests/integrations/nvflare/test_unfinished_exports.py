"""A job in NVFlare's layout that fails has its latest model in NVFlare's format too."""

import numpy as np
import pytest

import ccwf
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import PATIENCE

AFTER_ONE_ROUND = np.arange(1, 10, dtype=np.float32).reshape(3, 3) + 5  # (1 * 3 + 2 * 6) / 3
OVERRIDES = {"step": 3, "num_rounds": 3}


@pytest.fixture
def failing(launcher):
    launcher.change("train.py", "    else:\n", "    else:\n        assert model.current_round < 1\n")
    return launcher.path


def test_in_a_simulation(failing, tmp_path):
    result = ccwf.simulate(failing, workspace=tmp_path / "run", overrides=OVERRIDES)
    assert result.status == "FINISHED:EXECUTION_EXCEPTION"
    np.testing.assert_array_equal(np.load(tmp_path / "run/sites/site-2/models/last_global_model.npy"), AFTER_ONE_ROUND)


def test_at_a_deployed_site(failing, tmp_path):
    with Cluster(tmp_path / "cluster", ("site-1", "site-2")) as cluster:
        admin = cluster.start().connect()
        job = admin.wait_for_job(admin.submit_job(failing, OVERRIDES), PATIENCE).job_id
        admin.delete_job(job)
    path = cluster.kits / f"site-2/jobs/{job}/models/last_global_model.npy"
    np.testing.assert_array_equal(np.load(path), AFTER_ONE_ROUND)
