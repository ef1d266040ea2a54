import shutil

import pytest

import ccwf
from tests.end_to_end.harness import COMPLETED, Fifo, files_in, run, started, write_job

WAITING = """
    def initial_model(ctx):
        Path(ctx.params["ready"]).write_text(".")
        os.read(os.open(ctx.params["go"], os.O_RDONLY), 1)
        return toy.initial_model(ctx)
"""


@pytest.fixture(scope="module")
def contested(tmp_path_factory):
    """A workspace, and the command that asked for it while a run was under way there."""
    home = tmp_path_factory.mktemp("contested")
    with Fifo(home / "ready") as ready, Fifo(home / "go") as go:
        job = write_job(home, WAITING, params={"ready": ready.path, "go": go.path})
        with started("simulate", job, "-w", home / "run") as first:
            ready.wait()
            second = run("simulate", write_job(home / "other"), "-w", home / "run", code=2)
            go.notify()
            assert first.finish().returncode == 0
    return home / "run", second


def assert_refused(home, reason, job, **options):
    before = files_in(home)
    with pytest.raises(ccwf.ConfigError, match=reason):
        ccwf.simulate(job, **options)
    assert files_in(home) == before


def test_a_second_run_on_a_workspace_is_refused_and_the_first_goes_on(contested):
    workspace, second = contested
    assert f"another simulation is running in {workspace}" in second.err
    result = ccwf.JobResult.load(workspace)
    assert result.status == COMPLETED
    assert list(result.model()) == ["w"]
    assert (workspace / "sites" / "site-1" / "log.jsonl").exists()


@pytest.mark.parametrize("name", ["thesis.tex", ".hidden", "result.json", "sites/zurich/patients.csv"])
def test_a_directory_that_is_not_a_workspace_is_left_alone(tmp_path, name):
    path = tmp_path / "mine" / name
    path.parent.mkdir(parents=True)
    path.write_text("precious")
    assert_refused(tmp_path, "not a ccwf workspace", write_job(tmp_path), workspace=tmp_path / "mine")


def test_a_file_is_no_workspace(tmp_path):
    (tmp_path / "mine").write_text("precious")
    assert_refused(tmp_path, "is a file", write_job(tmp_path), workspace=tmp_path / "mine")


def test_the_job_folder_is_no_workspace(tmp_path):
    job = write_job(tmp_path)
    assert_refused(tmp_path, "not a ccwf workspace", job, workspace=job)


def test_a_faulty_job_does_not_cost_the_last_result(tmp_path, contested):
    workspace = shutil.copytree(contested[0], tmp_path / "run")
    assert_refused(tmp_path, "sise", write_job(tmp_path), workspace=workspace, overrides={"sise": 3})
