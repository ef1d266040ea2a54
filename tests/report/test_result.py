import json
import subprocess
import sys

import numpy as np
import pytest

import ccwf
from ccwf.protocol.events import Evaluated, Failure, JobFinished, Logged, ModelFile, Status
from ccwf.tensors.model_files import write_model
from ccwf.tensors.packed import pack
from ccwf.workflow.records import Evaluations, Score
from tests.report.story import COMPLETED, CROSS, STARTED, SWARM, document_of, result_of, scored


def put_model(home, value):
    return write_model(pack({"w": np.full(3, value)}), home / "models" / "last.safetensors")


def holding(directory, digest):
    return result_of(directory, SWARM, scored(0, 0.5), JobFinished(None, {"last": ModelFile(digest, ("a", "b"))}))


def test_attributes_mirror_the_file_and_unknown_keys_and_a_bom_are_ignored(tmp_path):
    document = document_of(STARTED, SWARM, scored(0, 0.5), COMPLETED)
    document["workflows"][0]["rounds"][0]["novel"] = document["models"]["novel"] = [1]
    (tmp_path / "result.json").write_text(json.dumps(document | {"novel": 1, "directory": "/elsewhere"}), "utf-8-sig")
    result = ccwf.JobResult.load(str(tmp_path))
    del document["format"]
    assert {key: getattr(result, key) for key in document} == document
    assert result.directory == tmp_path
    members = {"directory", "load", "metrics", "model", "output"}
    assert {name for name in dir(result) if name[0] != "_"} == {*document, "privacy", *members}
    assert result.privacy is None
    assert repr(result) == f"<JobResult 'digits' FINISHED:COMPLETED in {tmp_path}>"


def test_metrics_are_flat_rows_with_the_same_keys(tmp_path):
    rows = result_of(
        tmp_path,
        SWARM,
        scored(3, 0.5, contributors={"b": Score(7, {"loss": float("nan")})}),
        Logged("b", "swarm", 3, "lr", 0.1, step=120),
        CROSS,
        Evaluated("cross", Evaluations({"a": {"last": Score(4, {"f1": 0.25})}})),
    ).metrics()
    assert {tuple(row) for row in rows} == {
        ("workflow", "round", "kind", "site", "model", "metric", "value", "examples", "step")
    }
    assert [tuple(row.values()) for row in rows] == [
        ("swarm", 3, "train", "b", None, "loss", None, 7, None),
        ("swarm", 3, "score", "a", None, "accuracy", 0.5, 10, None),
        ("cross", None, "evaluation", "a", "last", "f1", 0.25, 4, None),
        ("swarm", 3, "logged", "b", None, "lr", 0.1, None, 120),
    ]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "there is no"),
        (b'{"format": 1, "job', "damaged"),
        (b"\xff\x00\x80", "damaged"),
        (b"[]", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b'{"format": 1}', "damaged.*job_id"),
        (json.dumps(document_of(STARTED) | {"models": {"last": {"sha256": "0"}}}).encode(), "damaged.*sites"),
        (
            json.dumps(document_of(STARTED, SWARM, scored(0, 0.5))).replace("examples", "n").encode(),
            r"examples.*rounds.0",
        ),
        (b'{"format": 2}', "format 2.*Upgrade"),
    ],
    ids=["missing", "cut", "binary", "list", "nested", "incomplete", "model", "round", "newer"],
)
def test_an_unusable_file_is_named_with_its_fault(tmp_path, content, complaint):
    if content:
        (tmp_path / "result.json").write_bytes(content)
    with pytest.raises(ccwf.Error, match=complaint) as caught:
        ccwf.JobResult.load(tmp_path)
    assert str(tmp_path / "result.json") in str(caught.value)


@pytest.mark.parametrize("home", [".", "sites/a", "sites/b"])
def test_a_model_is_found_in_a_download_or_at_any_site_that_holds_it(tmp_path, home):
    assert holding(tmp_path, put_model(tmp_path / home, 1.0)).model()["w"].tolist() == [1, 1, 1]


def test_a_wrong_copy_is_passed_over(tmp_path):
    put_model(tmp_path / "sites/a", 2.0)
    assert holding(tmp_path, put_model(tmp_path / "sites/b", 1.0)).model()["w"].tolist() == [1, 1, 1]


def test_a_later_runs_model_is_not_taken_for_this_ones(tmp_path):
    result = holding(tmp_path, put_model(tmp_path / "sites/a", 1.0))
    put_model(tmp_path / "sites/a", 2.0)
    with pytest.raises(ccwf.Error, match="later run"):
        result.model()


def test_a_result_outlives_a_change_of_directory(tmp_path, monkeypatch):
    holding(tmp_path / "w", put_model(tmp_path / "w", 1.0))
    monkeypatch.chdir(tmp_path)
    result = ccwf.JobResult.load("w")
    monkeypatch.chdir("/")
    assert "w" in result.model()


@pytest.mark.parametrize(
    ("events", "which", "reason"),
    [
        ([JobFinished(Failure(Status.ABNORMAL, "b is lost"), {})], "last", "did not complete.*b is lost"),
        ([SWARM, scored(0, 0.5), CROSS, COMPLETED], "best", "key_metric"),
        ([SWARM, scored(0, 0.5, best=True), COMPLETED], "best", "result_clients"),
        ([SWARM, scored(0, 0.5), COMPLETED], "last", "result_clients"),
        ([CROSS, COMPLETED], "last", "no workflow"),
        ([JobFinished(None, {"last": ModelFile("0", ("a",))})], "last", "removed, or never fetched"),
        ([COMPLETED], "final", "'last' and 'best', not 'final'"),
    ],
)
def test_a_missing_model_is_explained(tmp_path, events, which, reason):
    with pytest.raises(ccwf.Error, match=reason):
        result_of(tmp_path, *events).model(which)


def test_results_reports_and_piped_progress_need_no_heavy_import(tmp_path):
    result_of(tmp_path, SWARM, scored(0, 0.5), COMPLETED)
    code = """
import pathlib, sys, ccwf
from ccwf.report import recorder
from ccwf.report.html import page
from ccwf.report.terminal import progress, summary
with progress.show_progress(sys.stdout):
    result = ccwf.JobResult.load(sys.argv[1])
page.write_report(result, pathlib.Path(sys.argv[1]))
assert not {"numpy", "plotly", "safetensors", "rich"} & set(sys.modules)
summary.summary(result)  # whose tables rich lays out
assert not {"numpy", "plotly", "safetensors"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_load_takes_a_path_as_simulate_and_download_do(tmp_path, monkeypatch):
    result_of(tmp_path / "run", COMPLETED)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ccwf.JobResult.load("~/run").directory == tmp_path / "run"
    with pytest.raises(ccwf.ConfigError, match="must be a folder's path"):
        ccwf.JobResult.load(None)
