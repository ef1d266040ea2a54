"""The template `lightning`, as `ccwf new` writes it."""

import runpy

import pytest
import safetensors.torch
import torch
import yaml

from tests.frameworks.templates import ROWS, TrainedTemplate


def test_it_trains_and_its_model_file_scores_in_lightning_what_the_result_says(tmp_path):
    import lightning

    trained = TrainedTemplate("lightning", tmp_path)
    assert trained.result.warnings == []
    params = yaml.safe_load((trained.job / "job.yaml").read_text())["params"]
    network = runpy.run_path(str(trained.job / "task.py"))["Network"](params)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    for site in ROWS:
        model = safetensors.torch.load_file(tmp_path / "run" / "sites" / site / "models" / "best.safetensors")
        network.load_state_dict(model)
        x, y = trained.test_rows(site, {"moments": model["moments"].numpy()})
        rows = torch.utils.data.TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))
        (scores,) = trainer.validate(network, torch.utils.data.DataLoader(rows, len(rows)), verbose=False)
        assert trained.reported(site) == pytest.approx(scores, rel=1e-5)
        assert scores["accuracy"] > 0.8
