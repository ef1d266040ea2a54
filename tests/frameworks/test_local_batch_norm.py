"""FedBN with PyTorch: the recipe's own job, run with the relay as the only route and nothing sealed."""

import re
import runpy
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

import ccwf
from tests.docs.pages import blocks
from tests.end_to_end.harness import ROOT
from tests.end_to_end.taps import tap_server

SITES = ("a", "b", "c")
KEEPING = """
untapped_train = train

def train(weights, ctx):
    ctx.workdir.mkdir(exist_ok=True)
    torch.save(weights, ctx.workdir / f"given-{ctx.round}.pt")
    result = untapped_train(weights, ctx)
    torch.save(result.weights.state_dict(), ctx.workdir / f"trained-{ctx.round}.pt")
    return result
"""


def run_recipe(home, use, local):
    """Returns the result, and all that reached the server. That is all that any site sent, in plain bytes."""
    for block in blocks(ROOT / "docs/how-to/methods.md"):
        if block.file and block.file[0].parts[0] == "scans" and not block.file[1]:
            (path := home / block.file[0]).parent.mkdir(exist_ok=True)
            path.write_text(block.text + KEEPING * (path.name == "task.py"))
    settings = yaml.safe_load((path := home / "scans/job.yaml").read_text())
    workflow = {"use": use, "num_rounds": 4, "key_metric": "accuracy", "key_metric_mode": "min", "private_p2p": False}
    settings["workflows"] = [workflow, {"use": "cross_site_eval", "private_p2p": False}]
    path.write_text(yaml.safe_dump(settings | {"weights": {"local": local}}))
    with tap_server() as server:
        result = ccwf.simulate(home / "scans", sites=SITES, workspace=home / "run", relay=True)
    assert (result.error, result.warnings) == (None, [])
    return result, server.seen


def sent_kinds(result, wire):
    """The names of which some value that a site was given or has trained is in the recording."""
    models = [torch.load(path) for path in result.directory.glob("sites/*/work/*.pt")]
    assert len(models) == 2 * 4 * len(SITES)
    return {
        name
        for model in models
        for name, value in model.items()
        if value.unique().numel() > 1 and value.numpy().tobytes() in wire  # a run of zeros or ones is no evidence
    }


@pytest.mark.parametrize("use", ["swarm", "fedavg"])
def test_each_sites_best_file_scores_what_the_result_says_and_its_batch_norm_never_left(tmp_path, monkeypatch, use):
    result, wire = run_recipe(tmp_path, use, ["norm.*"])
    assert sent_kinds(result, wire) == {"hidden.weight", "hidden.bias", "out.weight", "out.bias"}
    assert not re.search(rb"norm\.(weight|bias|running_var|num_batches)", wire)

    monkeypatch.setitem(sys.modules, "data", type(sys)("data"))
    vars(sys.modules["data"]).update(runpy.run_path(tmp_path / "scans/data.py"))
    evaluate = runpy.run_path(tmp_path / "scans/task.py")["evaluate"]
    training, across = result.workflows
    best = training["best"]["round"]
    assert best < 3  # so that the sites have trained their BatchNorm further since
    for site in SITES:
        weights = load_file(result.directory / f"sites/{site}/models/best.safetensors")
        accuracy = evaluate(weights, ccwf.Context(site=site, sites=SITES)).metrics["accuracy"].item()
        assert accuracy == training["rounds"][best]["scores"][site]["metrics"]["accuracy"]
        assert accuracy == across["evaluations"][site]["best"]["metrics"]["accuracy"]
        given_next = torch.load(result.directory / f"sites/{site}/work/given-{best + 1}.pt")
        assert all(torch.equal(weights[name], value) for name, value in given_next.items())


def test_without_local_the_same_recording_holds_them(tmp_path):
    result, wire = run_recipe(tmp_path, "swarm", [])
    assert sent_kinds(result, wire) >= {"norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"}
