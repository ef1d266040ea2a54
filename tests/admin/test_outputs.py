"""Downloading the outputs of a job that has failed, from real daemons."""

import shutil

import pytest

import ccwf
from ccwf.admin import download
from ccwf.gate.record import read_entries
from ccwf.job.files.bundle import files_of, make_bundle
from ccwf.report.recorder import document_of
from tests.cli import inline
from tests.end_to_end.harness import PATIENCE, files_in
from tests.support import with_outputs


@pytest.fixture(scope="module")
def with_two_outputs(admin, tmp_path_factory):
    """`count` has ended, and has written its output. That of `table` is only in a checkpoint."""
    job = admin.submit_job(
        with_outputs.write(tmp_path_factory.mktemp("outputs"), sites=["north", "south"]), {"fail": True}
    )
    result = admin.wait_for_job(job, PATIENCE)
    assert result.error["workflow"] == "table"
    with pytest.raises(ccwf.Error, match="the output of table is at the sites"):
        result.output("table")
    return job


def test_a_site_withholds_an_output_as_it_does_a_model(admin, with_two_outputs, withholding, tmp_path):
    with pytest.warns(UserWarning, match="the output of workflow [12] was not downloaded: north refused"):
        result = admin.download_job_result(with_two_outputs, tmp_path)
    assert not (tmp_path / "outputs").exists()
    with pytest.raises(ccwf.Error, match="never fetched"):
        result.output("count")


def test_outputs_are_downloaded_recorded_and_outlast_their_job(cluster, admin, with_two_outputs, tmp_path, monkeypatch):
    job = with_two_outputs
    shown = inline.ccwf("admin", cluster.kits / "boss", "-c", f"download_job {job} {tmp_path}").stdout
    assert f"Output of table: {tmp_path}/outputs/table" in shown
    assert "the output of count is of round 1 and the output of table is of round 0" in shown
    assert "model" not in shown
    result = ccwf.JobResult.load(tmp_path)
    assert result.output("count")["secret"] == with_outputs.SECRET
    assert result.output("table") == {name: tmp_path / "outputs/table" / name for name in with_outputs.FILES}
    sent = [entry for entry in read_entries(cluster.kits / "north" / "sent", job) if entry.kind == "download"]
    assert [(entry.to, entry.about, entry.digest) for entry in sent] == [
        ("boss", f"the output of workflow {number}", f"sha256:{workflow['output']['sha256']}")
        for number, workflow in enumerate(result.workflows, 1)
    ]

    with monkeypatch.context() as restored, pytest.warns(UserWarning, match="the server has forgotten") as warned:
        restored.setattr(download, "document_of", lambda events: document_of(events) | {"workflows": []})
        admin.download_job_result(job, tmp_path)
    assert [str(each.message).split()[0] for each in warned] == [f"{tmp_path}/outputs/{w}" for w in ("count", "table")]

    assert not [name for name in files_of(make_bundle(tmp_path).data) if name.startswith("outputs/")]
    fetched = files_in(tmp_path / "outputs")
    shutil.rmtree(tmp_path / "outputs/count")
    (tmp_path / "outputs/table/empty").write_text("my notes")
    with pytest.warns(UserWarning, match="outputs/table is not as ccwf wrote it, and was left alone"):
        admin.download_job_result(job, tmp_path)
    assert files_in(tmp_path / "outputs") == fetched | {"table/empty": b"my notes"}

    admin.delete_job(job)
    north, south = (files_in(cluster.kits / site / "jobs" / job / "outputs") for site in ("north", "south"))
    assert north == fetched
    assert south == {name: data for name, data in fetched.items() if "count" not in name and "output-1" not in name}
