"""`weights.local` with a patched trainer, whose model has its embedding tied to its head."""

import shutil

import torch
from safetensors.torch import load_file

import ccwf
from tests.end_to_end.harness import write_job
from tests.frameworks.huggingface import tiny

SCRIPT = """
import ccwf.client.hf as flare
import tiny

trainer = tiny.trainer(train=tiny.rows(9, seed=len(flare.get_site_name())))
flare.patch(trainer)
while flare.is_running():
    trainer.evaluate()
    trainer.train()
"""


def test_each_sites_best_file_has_its_own_tied_embedding_and_scores_what_the_result_says(tmp_path):
    worst_first = {"key_metric": "eval_loss", "key_metric_mode": "max"}  # so that `best` is an earlier round
    workflows = [{"use": "swarm", "num_rounds": 3, **worst_first}, {"use": "cross_site_eval"}]
    executor = {"script": "fit.py", "tasks": ["train", "evaluate", "submit_model"]}
    weights = {"local": ["lm_head.weight", "*.ln_f.*"]}
    job = write_job(tmp_path, workflows=workflows, model="tiny:first_model", executor=executor, weights=weights)
    shutil.copy(tiny.__file__, job)
    (job / "fit.py").write_text(SCRIPT)
    result = ccwf.simulate(job, sites=["a", "bb"], workspace=tmp_path / "run")
    assert result.error is None
    assert "transformer.wte.weight" not in result.model("best", shared_only=True)
    training, across = result.workflows
    assert training["best"]["round"] < 2
    models = {site: load_file(result.directory / f"sites/{site}/models/best.safetensors") for site in result.sites}
    assert not torch.equal(models["a"]["transformer.wte.weight"], models["bb"]["transformer.wte.weight"])
    for site, model in models.items():
        network = tiny.model()
        network.load_state_dict(model)
        loss = tiny.trainer(network).evaluate()["eval_loss"]
        assert loss == training["rounds"][training["best"]["round"]]["scores"][site]["metrics"]["eval_loss"]
        assert loss == across["evaluations"][site]["best"]["metrics"]["eval_loss"]
