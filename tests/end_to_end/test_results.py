import shutil

import pytest

import ccwf
from tests.end_to_end import plain, toy
from tests.end_to_end.harness import COMPLETED, files_in, write_job

SITES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    home = tmp_path_factory.mktemp("first")
    job = write_job(home, "", [{"use": "swarm", "num_rounds": 3, "key_metric": "rising"}], {"size": toy.BIG})
    return ccwf.simulate(job, sites=SITES, workspace=home / "run")


def test_the_final_model_can_be_the_best(first):
    assert first.workflows[0]["best"] == {"round": 2, "metric": "rising", "value": 2}
    assert first.models["best"] == first.models["last"]
    initial = toy.initial_model(ccwf.Context(params={"size": toy.BIG}))
    plain.assert_same(first.model("best"), plain.swarm(toy.train, initial, SITES, 3).models[-1])


def test_nothing_of_the_first_run_shows_in_the_second(first, tmp_path):
    workspace = shutil.copytree(first.directory, tmp_path / "run")
    (workspace / "notes.txt").write_text("mine")
    assert len(list(workspace.rglob("*.safetensors"))) == 6
    job = write_job(tmp_path, "evaluate = None", [{"use": "cyclic", "result_clients": ["b"]}])

    second = ccwf.simulate(job, sites=["a", "b"], workspace=workspace)

    files = files_in(workspace)
    assert (second.status, second.models["best"]) == (COMPLETED, None)
    assert [name for name in files if name.endswith(".safetensors")] == ["sites/b/models/last.safetensors"]
    assert second.model()["w"].shape == (toy.SMALL,)
    assert not (workspace / "sites" / "c").exists()
    assert [name for name, content in files.items() if first.job_id.encode() in content] == []
    assert b"rising" not in files["result.json"]
    assert files["notes.txt"] == b"mine"
