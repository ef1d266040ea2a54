"""A folder that is near a job, and is none."""

import pytest

import ccwf
from ccwf.job.load import load_job

LAYOUTS = {
    "ours": ["job.yaml", "app/custom/train.py"],
    "nvflare": ["meta.conf", "app/config/config_fed_client.conf", "app/custom/train.py"],
}


def make(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def refusal(path):
    with pytest.raises(ccwf.ConfigError) as caught:
        load_job(path)
    return str(caught.value)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "given", [".", "repo/examples", "JOB/app", "JOB/app/custom", "JOB/app/custom/train.py"], ids=str
)
def test_a_path_above_or_within_a_job_points_to_it(tmp_path, monkeypatch, layout, given):
    job = "repo/examples/hello/jobs/one"
    make(tmp_path / job, LAYOUTS[layout])
    monkeypatch.chdir(tmp_path)
    assert refusal(given.replace("JOB", job)).endswith(f"Did you mean {job!r}?")


def test_several_jobs_are_listed_without_copies_in_workspaces_or_other_tools_meta_files(tmp_path, monkeypatch):
    make(tmp_path, ["jobs/a/job.yaml", "b/job.yaml", "recipe/meta.yaml", "run/.ccwf-workspace", "run/code/job.yaml"])
    monkeypatch.chdir(tmp_path)
    assert refusal(".").endswith("Did you mean one of 'b', 'jobs/a'?")


def test_an_app_with_no_job_around_it_is_told_what_to_add(tmp_path):
    make(tmp_path, ["hello/config/config_fed_client.json"])
    assert 'a meta.json with {"deploy_map": {"hello": ["@ALL"]}} beside it' in refusal(tmp_path / "hello")
