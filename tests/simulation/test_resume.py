"""What a resumed simulation keeps: its data, its result and the files that its job wrote."""

import shutil

import pytest

import ccwf
from ccwf.job.files.bundle import make_bundle
from ccwf.simulation.inputs import recorded_data
from ccwf.simulation.workspace import move_run_aside
from tests.end_to_end.harness import files_in, write_job

COUNTING = """
    def train(weights, ctx):
        examples = int((ctx.data / f"round-{ctx.round}").read_text()) if ctx.data else 200
        with open("rounds.txt", "a") as file:
            file.write(str(ctx.round))
        Path("toy.py").write_text("raise SystemExit")
        return ccwf.Result(weights=weights, examples=examples)
"""


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    home = tmp_path_factory.mktemp("failed")
    (home / "data").mkdir()
    (home / "data/round-0").write_text("40")
    job = write_job(home, COUNTING, [{"use": "swarm", "num_rounds": 2}])
    assert ccwf.simulate(job, workspace=home / "run", data=home / "data").error["round"] == 1
    (home / "data/round-1").write_text("41")
    return home


@pytest.fixture
def workspace(failed, tmp_path):
    return shutil.copytree(failed / "run", tmp_path / "run")


def examples(result):
    return [entry["contributors"]["site-1"]["examples"] for entry in result.workflows[0]["rounds"]]


def test_a_run_that_moved_aside_goes_on_with_its_data_its_own_files_and_the_signed_code(failed, workspace):
    moved = move_run_aside(workspace)
    models = moved / "sites/site-1/models"
    (models / "last.safetensors").write_text("tuned")
    assert examples(ccwf.simulate(failed / "job", workspace=moved, resume=True)) == [40, 41]
    assert (moved / "sites/site-1/code/rounds.txt").read_text().endswith("01")
    assert (moved / "sites/site-1/work/set-aside/1/toy.py").read_text() == "raise SystemExit"
    assert sorted(files_in(models)) == ["last.changed-1.safetensors", "last.safetensors"]
    assert (models / "last.changed-1.safetensors").read_text() == "tuned"


def test_a_resume_on_the_pool_goes_on_without_a_state_that_is_missing(tmp_path):
    code = """
        def train(weights, ctx):
            ctx.state["round"] = ctx.round
            if ctx.round == 1:
                (ctx.workdir / "mended").read_text()
            return toy.train(weights, ctx)
    """
    job = write_job(tmp_path, code, [{"use": "swarm", "num_rounds": 2}])
    workspace = tmp_path / "run"
    assert ccwf.simulate(job, workspace=workspace, backend="pool").error["round"] == 1
    for work in workspace.glob("sites/*/work"):
        (work / "mended").touch()
    for state in workspace.glob("sites/site-1/recovery/state-*"):
        state.unlink()
    result = ccwf.simulate(job, workspace=workspace, backend="pool", resume=True)
    assert result.error is None
    assert [warning["site"] for warning in result.warnings if "state was missing" in warning["message"]] == ["site-1"]


def test_new_data_replaces_the_old_and_is_missed_when_it_is_gone(failed, workspace, tmp_path):
    (tmp_path / "new").mkdir()
    result = ccwf.simulate(failed / "job", workspace=workspace, data=tmp_path / "new", resume=True)
    assert f"{tmp_path}/new/round-" in result.error["message"]
    (tmp_path / "new").rmdir()
    before = files_in(workspace)
    with pytest.raises(ccwf.ConfigError, match=f"had its data in {tmp_path}/new, which no longer exists"):
        ccwf.simulate(failed / "job", workspace=workspace, resume=True)
    assert files_in(workspace) == before


def test_a_run_that_recorded_no_data_paths_must_be_told_them(failed, workspace):
    (workspace / "server/data.json").unlink()
    with pytest.raises(ccwf.ConfigError, match="no record of its data"):
        ccwf.simulate(failed / "job", workspace=workspace, resume=True)
    result = ccwf.simulate(failed / "job", workspace=workspace, data="none", resume=True, backend="pool")
    assert examples(result) == [40, 200]
    assert (workspace / "sites/site-1/code/rounds.txt").read_text().endswith("01")


def test_a_run_that_had_data_cannot_go_on_without(failed, workspace):
    with pytest.raises(ccwf.ConfigError, match="none does not exist"):
        ccwf.simulate(failed / "job", workspace=workspace, data="none", resume=True)


def test_without_a_record_only_a_job_that_cannot_have_read_data_need_not_be_told(tmp_path):
    assert recorded_data(tmp_path, make_bundle(write_job(tmp_path / "a", "import torch.utils.data"))) == {}
    with pytest.raises(ccwf.ConfigError, match="no record of its data"):
        recorded_data(tmp_path, make_bundle(write_job(tmp_path / "b", "def train(w, c): return c.data")))


def test_a_resume_that_cannot_start_leaves_the_result(failed, workspace, monkeypatch):
    def fail(*arguments):
        raise ccwf.Error("the disk is full")

    monkeypatch.setattr("ccwf.simulation.loopback.run_federation", fail)
    monkeypatch.setattr("ccwf.simulation.history.write_history", fail)
    with pytest.raises(ccwf.Error, match="the disk is full"):
        ccwf.simulate(failed / "job", workspace=workspace, resume=True)
    assert examples(ccwf.JobResult.load(workspace)) == [40]
