"""Folders in the styles of NVFlare 2.4 to 2.9, run from end to end."""

import json

import numpy as np
import pytest

import ccwf
from ccwf.integrations.nvflare.persistors import Persistor
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, PATIENCE

INITIAL = np.arange(1, 10, dtype=np.float32).reshape(3, 3)


def test_a_launched_swarm_leaves_nvflares_model_files_and_cross_site_scores(launcher, tmp_path):
    result = ccwf.simulate(launcher.path, workspace=tmp_path / "run", overrides={"step": 3, "num_rounds": 2})
    assert result.status == COMPLETED, result.error
    models = result.directory / "sites" / "site-2" / "models"
    np.testing.assert_array_equal(np.load(models / "last_global_model.npy"), INITIAL + 10)  # (1 * 3 + 2 * 6) / 3 each
    np.testing.assert_array_equal(np.load(models / "best_global_model.npy"), INITIAL + 5)
    means = {"site-1": 13, "site-2": 16, "GLOBAL_last_global_model": 15, "GLOBAL_best_global_model": 10}
    row = {model: {"mean": mean} for model, mean in means.items()}
    scores = json.loads((result.directory / "cross_site_val" / "cross_val_results.json").read_text())
    assert scores == {"site-1": row, "site-2": row}
    assert result.provenance["overrides"] == {"step": 3, "num_rounds": 2}


def test_each_site_runs_its_own_app_and_excluded_tensors_stay_at_home(per_site, tmp_path):
    torch = pytest.importorskip("torch")
    result = ccwf.simulate(per_site.path, workspace=tmp_path / "run")
    assert result.status == COMPLETED, result.error
    saved = torch.load(result.directory / "sites" / "oslo" / "models" / "FL_global_model.pt", weights_only=True)
    assert {name: tensor.tolist() for name, tensor in saved["model"].items()} == {"shared": [13] * 3, "private": [1]}
    assert not (result.directory / "cross_site_val").exists()


def test_a_submitted_job_runs_and_its_download_holds_the_cross_site_scores(toy, tmp_path):
    toy.change("*server.json", "}\n\t],", '}, {"name": "CrossSiteEvalServerController"}],')
    half = '{"tasks": ["cse_*"], "executor": {"name": "CrossSiteEvalClientController"}},'
    toy.change("*client.json", '"executors": [', f'"executors": [{half}')
    with Cluster(tmp_path / "cluster", ("north", "south")) as cluster:
        admin = cluster.start().connect()
        job_id = admin.submit_job(toy.path, overrides={"delta": 0.25})
        assert admin.wait_for_job(job_id, timeout=PATIENCE).status == COMPLETED
        result = admin.download_job_result(job_id, tmp_path / "out")
    np.testing.assert_array_equal(result.model("last")["numpy_key"], INITIAL + 0.5)
    scores = json.loads((result.directory / "cross_site_val" / "cross_val_results.json").read_text())
    assert set(scores["north"]) == {"north", "south", "GLOBAL_last_global_model"}


def test_a_checkpoint_is_read_as_weights_alone(tmp_path):
    torch = pytest.importorskip("torch")
    persistor = Persistor("app", True, "last.pt", "best.pt", checkpoint=str(tmp_path / "start.ckpt"))
    torch.save({"model": {"w": torch.ones(2)}, "train_conf": {}}, persistor.checkpoint)
    assert persistor.initial_model(tmp_path, "app", 0, str).values()["w"].tolist() == [1, 1]
    torch.save(torch.nn.Linear(1, 1), persistor.checkpoint)
    with pytest.raises(ccwf.Error, match="holds more than weights"):
        persistor.initial_model(tmp_path, "app", 0, str)
