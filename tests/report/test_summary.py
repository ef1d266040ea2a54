import math

import pytest

from ccwf.protocol.events import Evaluated, Failure, JobFinished, ModelFile, Notice, Status
from ccwf.report.terminal.summary import failure_line, summary
from ccwf.workflow.records import Evaluations, Score
from tests.report.story import COMPLETED, CROSS, SWARM, result_of, scored


def matrix(directory, scores):
    return summary(result_of(directory, CROSS, Evaluated("cross", Evaluations(scores)), COMPLETED))


def test_a_completed_job_is_told_in_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("sites/b/models/last.safetensors", "server/log.jsonl", "report.html"):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).touch()
    scores = {
        "a": {"a": Score(1, {"accuracy": 1.0}), "last": Score(1, {"accuracy": 0.5})},
        "b": {"a": Score(3, {"accuracy": 0.0}), "last": Score(3, {"accuracy": 1.0})},
    }
    result = result_of(
        tmp_path / "run",
        SWARM,
        scored(0, 0.75, best=True),
        scored(1, 0.5, seconds=1.0),
        Notice(0, "site_lost", "b", 0, "silent"),
        CROSS,
        Evaluated("cross", Evaluations(scores, {"b": "b has trained no model"})),
        JobFinished(None, {"last": ModelFile("0", ("b",))}),
    )
    assert summary(result).splitlines() == [
        "Job digits completed (2 sites).",
        "",
        "workflow  rounds   time  last             best",
        "swarm          2  1.5 s  accuracy 0.5000  accuracy 0.7500 (round 0)",
        "",
        "cross: accuracy of each model (rows) at each site (columns)",
        "model       a       b  overall  site mean",
        "a      1.0000  0.0000   0.2500     0.5000",
        "last   0.5000  1.0000   0.8750     0.7500",
        "",
        "cross: models that were not scored:",
        "  b: b has trained no model",
        "",
        "Notices:",
        "  site_lost, b, round 0: silent",
        "",
        "Result:      run/result.json",
        "Report:      run/report.html",
        "Last model:  run/sites/b/models/last.safetensors",
        "Site logs:   run/sites/*/log.jsonl",
        "Server log:  run/server/log.jsonl",
    ]


def test_a_mean_skips_sites_without_a_finite_score(tmp_path):
    good = Score(1, {"f1": 0.5})
    scores = {
        "a": {"x": good, "y": good, "z": good},
        "b": {"x": Score(0, {"f1": 0.0}), "y": Score(1, {"f1": math.nan})},
    }
    rows = [line.split() for line in matrix(tmp_path, scores).splitlines()]
    assert ["x", "0.5000", "-", "0.5000", "0.5000"] in rows
    assert ["y", "0.5000", "nan", "0.5000", "0.5000"] in rows
    assert ["z", "0.5000", "-", "0.5000", "0.5000"] in rows


def test_a_large_matrix_is_cut_down_but_keeps_the_global_model_and_true_means(tmp_path):
    sites = [f"site-{number}" for number in range(40)]
    scores = {
        site: {model: Score(1, dict.fromkeys("pqrst", float(n >= 20))) for model in (*sites, "last")}
        for n, site in enumerate(sites)
    }
    text = matrix(tmp_path, scores)
    lines = [line for line in text.splitlines() if not line.startswith("Result:")]
    assert len(lines) < 55
    assert max(map(len, lines)) <= 100
    assert [line.split()[-3:] for line in lines if line.startswith("last")] == [["0.0000", "0.5000", "0.5000"]] * 3
    assert "11 of 41 models at 9 of 40 sites" in text
    assert "result.json has 2 more metrics" in text


def test_names_are_escaped_and_wide_ones_stay_aligned(tmp_path):
    text = matrix(tmp_path, {"東京": {"\x1b[1m": Score(1, {"\u202eacc": 1.0})}})
    assert "cross: \\u202eacc" in text
    assert "model      東京  overall  site mean\n\\x1b[1m  1.0000   1.0000     1.0000" in text


def test_a_failed_job_points_to_the_sites_log_without_repeating_the_cause(tmp_path):
    (tmp_path / "sites").mkdir()
    text = summary(result_of(tmp_path, SWARM, JobFinished(Failure(Status.ABNORMAL, "boom", "b"), {})))
    assert text.startswith("Job digits failed")
    assert "sites/b/log.jsonl" in text
    assert "boom" not in text


@pytest.mark.parametrize(
    ("failure", "line"),
    [
        (
            Failure(Status.EXECUTION_EXCEPTION, "ValueError: no (task.py:41)", "zurich", "swarm", 3),
            "Job failed in swarm, round 3, at zurich: ValueError: no (task.py:41)",
        ),
        (Failure(Status.ABNORMAL, "stalled", None, "swarm", 0), "Job failed in swarm, round 0: stalled"),
        (Failure(Status.FAILED_TO_RUN, "no data", "a"), "Job failed at a: no data"),
        (Failure(Status.FAILED_TO_RUN, "one\n\x1btwo"), "Job failed: one\n    \\x1btwo"),
        (Failure(Status.ABORTED, "interrupted", None, "swarm"), "Job was aborted in swarm: interrupted"),
        (Failure(Status.ABORTED, ""), "Job was aborted."),
    ],
)
def test_a_failure_names_what_is_known_of_its_place(tmp_path, failure, line):
    assert failure_line(result_of(tmp_path, JobFinished(failure, {}))) == line
