"""Outputs in a simulation's workspace, and `ctx.results` on each backend that needs no Ray."""

import json
from pathlib import Path

import numpy as np
import pytest

import ccwf
from ccwf.storage import stored_outputs
from ccwf.workflow.output_codec import CommittedOutput
from tests.cli import inline
from tests.end_to_end.harness import files_in
from tests.support import with_outputs


def shown_as_json(value):
    (text,) = stored_outputs.files_in(CommittedOutput("flow", value), Path()).values()
    return json.loads(text)


def test_the_json_of_a_value_spells_only_so_many_elements_and_prefers_small_arrays(monkeypatch):
    monkeypatch.setattr(stored_outputs, "MAX_SHOWN", 10)
    shown = shown_as_json({"layers": [np.zeros(4)] * 3, "counts": np.array([[1, np.inf]]), "sites": np.int8(3)})
    assert shown == {"layers": [{"dtype": "float64", "shape": [4]}] * 3, "counts": [[1, None]], "sites": 3}


def test_the_json_of_a_value_keeps_keys_apart_that_it_has_no_type_for():
    keys = [-np.inf, np.inf, 0.5, None, b"a", b"b", (1, "c")]
    assert list(shown_as_json(dict.fromkeys(keys))) == ["-inf", "inf", "0.5", "null", "b'a'", "b'b'", '[1, "c"]']


def test_a_pools_sites_read_earlier_outputs_and_share_their_files(tmp_path):
    result = ccwf.simulate(with_outputs.write(tmp_path, sites=5), workspace=tmp_path / "run", backend="pool")
    assert result.output("table")["seen/by site.txt"].read_text() == f"{with_outputs.SECRET} at both"
    files = [path.stat().st_ino for path in tmp_path.glob("run/sites/*/outputs/.stored/output-2.ccwf")]
    assert len(files) == 5 and len(set(files)) <= 3  # the first site's, and one from each holder of the checkpoint


def test_a_failed_run_has_its_outputs_and_a_resume_gives_them_to_the_next_workflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = with_outputs.write(tmp_path, sites=2)
    options = ("-w", "run", "--backend", "processes")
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
        ["site-1", "site-2"],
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
