import os
import re
from pathlib import Path

import pytest

import ccwf
from tests.end_to_end.harness import COMPLETED, ROOT, run

TEST_RECORDS = {"cleveland": 104, "hungarian": 89, "switzerland": 16, "va": 45}


def scores_of_last(workspace, *, has_alone=True):
    result = ccwf.JobResult.load(workspace)
    assert result.status == COMPLETED
    evaluations = result.workflows[-1]["evaluations"]
    rows = {site: list(row) for site, row in evaluations.items()}
    alone = [f"{site} alone" for site in result.sites if has_alone]
    assert rows == {site: [*alone, *result.sites, "last", "best"] for site in result.sites}
    return {site: row["last"] for site, row in evaluations.items()}


def pooled_accuracy(scores):
    correct = sum(score["examples"] * score["metrics"]["accuracy"] for score in scores.values())
    return correct / sum(score["examples"] for score in scores.values())


def test_digits_reaches_95_percent(tmp_path):
    run("simulate", ROOT / "jobs" / "digits", "-w", tmp_path)
    scores = scores_of_last(tmp_path)
    assert len(scores) == 4
    assert pooled_accuracy(scores) >= 0.95
    rows = ccwf.JobResult.load(tmp_path).workflows[-1]["evaluations"]
    alone = [pooled_accuracy({site: row[f"{own} alone"] for site, row in rows.items()}) for own in rows]
    assert 0.5 < min(alone) <= max(alone) < 0.9


def test_heart_disease_learns_from_the_four_hospitals(tmp_path):
    data = os.environ.get("CCWF_HEART_DATA")
    if not data or not Path(data).is_dir():
        pytest.skip("CCWF_HEART_DATA does not name a directory with the UCI Heart Disease files")
    run("simulate", ROOT / "jobs" / "heart-disease", "--sites", ",".join(TEST_RECORDS), "--data", data, "-w", tmp_path)
    scores = scores_of_last(tmp_path)
    assert {site: score["examples"] for site, score in scores.items()} == TEST_RECORDS
    # One split is too noisy for the mean per hospital, which tests/jobs checks over five. Guessing scores about 0.5.
    assert pooled_accuracy(scores) > 0.65
    assert re.search(r"<td>va</td><td>45</td>(<td>[+.\d]+</td>){3}<td>gain<", (tmp_path / "report.html").read_text())
