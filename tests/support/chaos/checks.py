"""What must hold of a job's commits and of its result."""

import hashlib

import numpy as np

from ccwf.protocol.events import RoundFinished
from ccwf.storage.checkpoint_file import read_checkpoint
from ccwf.storage.receipts import read_receipt
from ccwf.tensors.model_files import read_model
from tests.support.same_model import tensor_digest

from .private import CLIP
from .training import FROZEN, MAX_ROUNDS, MAX_SITES


def check_commit(deployment, ledger, lost_files):
    """Whenever the server stores the job: each checkpoint that it relies on is whole, on two disks."""
    for kept in ledger.current():
        assert len(set(kept.holders)) >= 2, "a checkpoint has one holder"
        for holder in kept.holders:
            path = deployment.folder_of(holder) / "recovery" / f"checkpoint-v{kept.view}-r{kept.round}"
            if path not in lost_files:
                assert path.exists(), f"{holder} does not have the checkpoint of round {kept.round}"
                read_checkpoint(path, kept.digest)


def written_models(deployment, lost_files):
    """The weights of a completed job's models, once each site that is said to have them is found to."""
    models = {}
    for which, model in deployment.stored.ledger.files.items():
        for site in model.sites:
            path = deployment.folder_of(site) / "models" / f"{which}.safetensors"
            if path not in lost_files:
                assert path.exists(), f"{site} does not have the {which} model"
                receipt = read_receipt(deployment.folder_of(site), which)
                found = (hashlib.sha256(path.read_bytes()).hexdigest(), model.digest)
                assert found == (receipt.sha256, receipt.digest), f"{site} does not have the {which} model"
                models[which] = models.get(which) or read_model(path)
    return models


def check_history(job, events, result, models):
    """The models hold exactly the updates that the result lists, once each, in their own rounds."""
    recorded = [event.round for event in events if isinstance(event, RoundFinished)]
    assert recorded == list(range(len(recorded))), f"a committed round was lost, or done again: {recorded}"
    training, evaluation = result["workflows"]
    assert evaluation.get("evaluations") or evaluation.get("pooled"), "the evaluation has not run"
    marks = np.zeros((MAX_ROUNDS, MAX_SITES))
    for entry in training["rounds"]:
        contributors = job.sites if job.secure else entry["contributors"]
        assert sorted([*contributors, *entry["absent"]]) == list(job.sites), "a site is unaccounted for"
        assert len(contributors) >= (job.min_clients or len(job.sites)), "a round has too few contributors"
        ranks = np.array([job.sites.index(site) for site in contributors])
        marks[entry["round"], ranks] = (ranks + 1) / (ranks + 1).sum() if job.workflow == "swarm" else 1
    assert np.allclose(models["last"]["marks"], marks), "an update counts twice, not at all, or in the wrong round"
    if job.frozen:
        assert all(np.array_equal(model["frozen"], FROZEN) for model in models.values()), "a frozen tensor has changed"
    marks[training["best"]["round"] + 1 :] = 0
    assert np.allclose(models["best"]["marks"], marks), "best is not the model of its round"


def check_private_model(result, models, released):
    """The last model is the sum of what the sites have released for it, so no other value has taken a part's place."""
    assert [entry["round"] for entry in result["workflows"][1]["rounds"]] == [0], "the second workflow has not run"
    expected = released.total(workflow=0, round=len(result["workflows"][0]["rounds"]) - 1, clip=CLIP)
    assert np.allclose(models["last"]["w"], expected, rtol=0, atol=1e-9), "the model is not what was released"


def check_same_bytes(job, result, models):
    digests, evaluation = job.fault_free()
    found = {which: tensor_digest(weights) for which, weights in models.items()}
    assert found == digests, "a strict job's models differ from the fault-free ones"
    assert result["workflows"][1] == evaluation, "its scores differ from the fault-free ones"
