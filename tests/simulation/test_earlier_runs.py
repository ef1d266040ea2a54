"""A simulation in a workspace that holds a run."""

import shutil
from pathlib import Path

import pytest

import ccwf
from ccwf.job.files.bundle import make_bundle
from ccwf.simulation.workspace import move_run_aside, open_workspace
from tests.end_to_end.harness import COMPLETED, files_in, run, write_job

ADDING = """
    def initial_model(ctx):
        return {"w": np.zeros(1)}

    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"] + ctx.params["step"]})
"""
MODEL = "sites/site-1/models/last.safetensors"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("finished")
    job = write_job(home, ADDING, params={"step": 1, "start": ""})
    assert ccwf.simulate(job, workspace=home / "run").status == COMPLETED
    return home


@pytest.fixture
def home(finished, tmp_path):
    """It holds `job`, and the workspace `run` with a model of 1."""
    return shutil.copytree(finished, tmp_path / "home")


def test_each_result_keeps_its_files_and_the_users_own_stay_in_place(home):
    workspace = home / "run"
    before = files_in(workspace)
    (workspace / "notes.txt").write_text("mine")
    (home / "run.4").write_text("also mine")
    results = [ccwf.JobResult.load(workspace)]
    results.append(ccwf.simulate(home / "job", workspace=workspace, overrides={"step": 2}))
    command = run("simulate", home / "job", "-w", workspace, "--set", "step=3")
    results.append(ccwf.JobResult.load(workspace))
    assert command.err == f"note: the workspace's earlier run is now in {home / 'run.6'}\n"
    assert [result.directory for result in results] == [home / "run.5", home / "run.6", workspace]
    assert [result.model()["w"][0] for result in results] == [1, 2, 3]
    assert files_in(home / "run.5") == before
    assert [(workspace / "notes.txt").read_text(), (home / "run.4").read_text()] == ["mine", "also mine"]


@pytest.mark.parametrize(
    ("data", "model"), [("sites/{site}/models", "{data}/last.safetensors"), ("", f"{{data}}/{MODEL}")]
)
def test_the_job_the_data_and_the_first_model_may_come_from_the_run_before(home, data, model):
    job = write_job(home / "run/sites", ADDING, params={"step": 10}, model=model)
    result = ccwf.simulate(job, workspace=home / "run", data=f"{home}/run/{data}")
    assert result.model()["w"][0] == 11
    assert (home / "run.1/sites/job/task.py").exists()


def test_a_result_finds_a_run_that_has_moved_twice(home):
    result = ccwf.JobResult.load(home / "run")
    assert move_run_aside(move_run_aside(home / "run")) == home / "run.1.1"
    assert result.model()["w"][0] == 1


@pytest.mark.parametrize("start", ["{home}/run", "~/run"])
def test_a_param_that_names_a_file_of_the_run_before_is_refused(home, monkeypatch, start):
    monkeypatch.setenv("HOME", str(home))
    before = files_in(home)
    with pytest.raises(ccwf.ConfigError, match="would move aside"):
        ccwf.simulate(home / "job", workspace=home / "run", overrides={"start": f"{start.format(home=home)}/{MODEL}"})
    assert files_in(home) == before


def test_a_run_that_moved_stays_out_of_the_bundle(home):
    digest = make_bundle(home / "job").digest
    assert move_run_aside((home / "run").rename(home / "job/run")) == home / "job/run.1"
    assert make_bundle(home / "job").digest == digest


def fail_renames(monkeypatch, failure):
    rename = Path.rename

    def failing(path, target):
        failure(Path(target))
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)


@pytest.mark.parametrize("target", ["server", "sites", "result.json", "run.1"])
def test_a_move_that_is_cut_short_is_undone_by_the_next_command(home, monkeypatch, target):
    def crash(path):
        if path.name == target:
            raise KeyboardInterrupt

    before = files_in(home)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_renames(patch, crash)
        move_run_aside(home / "run")
    with open_workspace(home / "run", resume=True):
        assert files_in(home) == before


def test_a_workspace_that_can_have_no_sibling_keeps_the_run_within(home, monkeypatch):
    def refuse_siblings(path):
        if path.parent == home:
            raise PermissionError

    result = ccwf.JobResult.load(home / "run")
    fail_renames(monkeypatch, refuse_siblings)
    assert move_run_aside(home / "run") == home / "run/run.1" == result.directory
    assert result.model()["w"][0] == 1
