import datetime
import json
import math
import os

import pytest

import ccwf
from ccwf.protocol.events import Evaluated, Failure, JobFinished, Logged, ModelFile, Notice, RoundFinished, Status
from ccwf.report.result_file import write_result
from ccwf.workflow.records import Evaluations, Round, Score
from tests.report.story import COMPLETED, CROSS, STARTED, SWARM, document_of, scored


def test_a_whole_job_is_recorded_in_the_published_format():
    record = Round(
        contributors={"a": Score(450, {"loss": 0.9}, {"train": 0.01})},
        scores={"a": Score(1, {"accuracy": 0.0}, {"wait": 1.0}), "b": Score(3, {"accuracy": 1.0})},
        aggregator="b",
        absent={"b": "refused"},
        best="accuracy",
    )
    assert document_of(
        STARTED,
        SWARM,
        Logged("a", "swarm", 0, "lr", 0.1),
        Notice(5.0, "site_lost", "b", 0, "silent"),
        RoundFinished("swarm", 0, 0.02, record),
        CROSS,
        Evaluated("cross", Evaluations({"a": {"last": Score(150, {"accuracy": 0.8}, {"wait": 1.0})}}, {"b": "none"})),
        JobFinished(None, {"last": ModelFile("00", ("a", "b"))}),
    ) == {
        "format": 1,
        "job_id": "j1",
        "name": "digits",
        "status": "FINISHED:COMPLETED",
        "sites": ["a", "b"],
        "error": None,
        "workflows": [
            {
                "name": "swarm",
                "use": "swarm",
                "rounds": [
                    {
                        "round": 0,
                        "seconds": 0.02,
                        "aggregator": "b",
                        "contributors": {"a": {"examples": 450, "metrics": {"loss": 0.9}, "seconds": {"train": 0.01}}},
                        "absent": {"b": "refused"},
                        "scores": {
                            "a": {"examples": 1, "metrics": {"accuracy": 0.0}},
                            "b": {"examples": 3, "metrics": {"accuracy": 1.0}},
                        },
                        "metrics": {"accuracy": 0.75},
                    }
                ],
                "best": {"round": 0, "metric": "accuracy", "value": 0.75},
            },
            {
                "name": "cross",
                "use": "cross_site_eval",
                "evaluations": {"a": {"last": {"examples": 150, "metrics": {"accuracy": 0.8}}}},
                "absent": {"b": "none"},
            },
        ],
        "models": {"last": {"sha256": "00", "sites": ["a", "b"], "round": None}, "best": None},
        "events": [{"time": 5.0, "kind": "site_lost", "site": "b", "round": 0, "detail": "silent"}],
        "warnings": [],
        "logged": [{"site": "a", "workflow": "swarm", "round": 0, "name": "lr", "value": 0.1, "step": None}],
        "provenance": {
            "bundle": "beef",
            "overrides": {"lr": 0.5},
            "seed": 7,
            "settings": {},
            "version": ccwf.__version__,
        },
    }


def test_a_job_is_running_until_it_finishes():
    document = document_of(STARTED, SWARM)
    assert document["status"] == "RUNNING"
    assert document["workflows"] == [{"name": "swarm", "use": "swarm", "rounds": [], "best": None}]


def test_a_failure_before_any_workflow_is_recorded():
    document = document_of(STARTED, JobFinished(Failure(Status.FAILED_TO_RUN, "no", site="a"), {}))
    assert (document["status"], document["workflows"]) == ("FINISHED:FAILED_TO_RUN", [])
    assert type(document["status"]) is str
    assert document["error"] == {"site": "a", "workflow": None, "round": None, "message": "no"}


def test_rounds_are_sorted_and_best_is_the_highest_marked_round():
    rounds = scored(1, 0.8, best=True), scored(2, 0.1), scored(0, 0.5, best=True), scored(2, 0.7)
    (workflow,) = document_of(STARTED, SWARM, *rounds)["workflows"]
    assert [(entry["round"], entry["metrics"]["accuracy"]) for entry in workflow["rounds"]] == [
        (0, 0.5),
        (1, 0.8),
        (2, 0.7),
    ]
    assert workflow["best"] == {"round": 1, "metric": "accuracy", "value": 0.8}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_json_cannot_hold_is_still_written(tmp_path, value):
    started = type(STARTED)("j", "\udc80", (), "", {"clip": [value], "day": datetime.date(2020, 1, 2)}, 0)
    write_result(document_of(started, SWARM, scored(0, value), Logged("a", "swarm", 0, "x", value)), tmp_path)
    document = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert document["provenance"]["overrides"] == {"clip": [str(value)], "day": "2020-01-02"}
    assert document["workflows"][0]["rounds"][0]["metrics"] == {"accuracy": None}
    assert document["logged"][0]["value"] is None


def test_a_failed_write_keeps_the_earlier_file_and_leaves_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    write_result(document_of(STARTED), tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ccwf.Error, match=r"cannot write .*result\.json: No space"):
        write_result(document_of(STARTED, COMPLETED), tmp_path)
    assert [json.loads(path.read_text())["status"] for path in tmp_path.iterdir()] == ["RUNNING"]
