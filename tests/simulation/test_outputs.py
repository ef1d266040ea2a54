"""Outputs in a simulation's workspace, and `ctx.results` on each backend that needs no Ray."""

import json

import pytest

import ccwf
from tests.cli import inline
from tests.end_to_end.harness import files_in
from tests.support import with_outputs


@pytest.mark.parametrize("backend", ["processes", "pool"])
def test_a_failed_run_has_its_outputs_and_a_resume_gives_them_to_the_next_workflow(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    job = with_outputs.write(tmp_path, sites=3)
    options = ("-w", "run", "--backend", backend)
    shown = inline.ccwf("simulate", job, *options, "--set", "fail=true", code=1).output
    assert "Output of table:  run/outputs/table" in shown
    assert "model" not in shown.lower()
    assert "best" not in shown
    files = ccwf.JobResult.load("run").output("table")
    assert files == {name: tmp_path / "run/outputs/table" / name for name in with_outputs.FILES}

    inline.ccwf("simulate", job, *options, "--resume")
    result = ccwf.JobResult.load("run")
    counted = result.output("count")
    assert (counted["round"], counted["large"].sum()) == (1, 2**20)
    assert json.loads((tmp_path / "run/outputs/count/output.json").read_text()) == {
        "round": 1,
        "secret": with_outputs.SECRET,
        "large": {"dtype": "float32", "shape": [2**20]},
    }
    assert files_in(tmp_path / "run/outputs") == files_in(tmp_path / "run/sites/site-1/outputs")
    assert [workflow.get("output", {}).get("sites") for workflow in result.workflows] == [
        ["site-1"],
        ["site-1", "site-2", "site-3"],
        None,
    ]
    assert result.models == {"last": None, "best": None}
    assert "output of count" in (report := (tmp_path / "run/report.html").read_text())
    assert with_outputs.SECRET not in report + (tmp_path / "run/result.json").read_text()

    for read, fault in (
        (lambda: result.output("check"), "check has no output: it has committed none"),
        (lambda: result.output("cont"), "no workflow 'cont'. Did you mean 'count'"),
        (result.model, r"only outputs. Read one with output\('count'\)"),
    ):
        with pytest.raises(ccwf.Error, match=fault):
            read()
    files["empty"].write_text("changed")
    with pytest.raises(ccwf.Error, match="table/empty is not as the job wrote it"):
        result.output("table")
    for stored in (tmp_path / "run").glob("**/output-1.ccwf"):
        stored.write_bytes(b"")
    with pytest.raises(ccwf.Error, match=r"output-1\.ccwf is not the output of count: it is damaged"):
        result.output("count")
