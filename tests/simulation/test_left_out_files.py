"""Simulations of a folder from which the bundle leaves something out."""

import shutil

import pytest

import ccwf
from ccwf.job.files.folder import choose_files
from ccwf.job.files.shipping import Shipment
from tests.end_to_end.harness import COMPLETED, write_job
from tests.job.files.test_private_files import SAMPLE, repack

READS_A_FILE = """
def train(weights, ctx):
    if ctx.round == 1:
        Path("notes/a.txt").read_text()
        Path(ctx.params["awaited"]).read_text()
    return toy.train(weights, ctx)
"""


@pytest.fixture
def job(tmp_path):
    job = write_job(tmp_path / "job", READS_A_FILE, [{"use": "swarm", "num_rounds": 2}], {"awaited": f"{tmp_path}/go"})
    (job / "notes").mkdir()
    (job / "notes/a.txt").touch()
    (job / ".gitignore").write_text("notes/")
    return job


def test_a_failure_over_a_file_that_was_left_out_says_so(job, tmp_path):
    result = ccwf.simulate(job, workspace=tmp_path / "run", backend="pool")
    assert "notes/a.txt was left out of the bundle (listed in .gitignore)" in result.error["message"]


def test_a_run_resumes_on_its_stored_bundle_although_the_folder_would_now_bundle_differently(
    job, tmp_path, monkeypatch
):
    shutil.copytree(SAMPLE / "kits/ca", job / "ca")
    with monkeypatch.context() as patch:  # everything travels, as it did in release 0.1.0
        patch.setattr(Shipment, "of", lambda folder, overrides: Shipment(choose_files(folder), repack(folder)))
        assert "left out" not in ccwf.simulate(job, workspace=tmp_path / "run", backend="pool").error["message"]
    (tmp_path / "go").touch()
    (job / "notes/a.txt").write_text("changed")
    with pytest.raises(ccwf.ConfigError, match=r"notes/a\.txt has changed"):
        ccwf.simulate(job, workspace=tmp_path / "run", backend="pool", resume=True)
    (job / "notes/a.txt").write_text("")
    assert ccwf.simulate(job, workspace=tmp_path / "run", backend="pool", resume=True).status == COMPLETED
