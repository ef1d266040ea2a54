"""A job's results are one map from name to checkpoint."""

import pytest

import ccwf
from ccwf.codec import decode_message, encode
from ccwf.controllers import Swarm
from ccwf.errors import ProtocolError
from ccwf.protocol.messages import CheckpointRef, Report, View
from ccwf.protocol.plan import Plan
from ccwf.protocol.requests import Forget, SaveModel
from ccwf.supervision import commit_ledger
from ccwf.supervision.result_rules import results_after
from ccwf.workflow.records import StatusReport
from tests.support.federation import JOB, run_job

CHECKPOINT = CheckpointRef(1, 0, b"", ("a",))
MESSAGES = {
    "view": lambda name: View(1, 0, ("a",), None, {name: CHECKPOINT}, True, {}, ()),
    "report": lambda name: Report(0, 1, StatusReport(timestamp=0.0, action=""), files={name: ""}),
    "save": lambda name: SaveModel(JOB, name, CHECKPOINT),
    "forget": lambda name: Forget(JOB, {name: CHECKPOINT}),
}


@pytest.fixture
def first_is_a_result(monkeypatch):
    """The job's first commit becomes a third result. Only the rules and the plan know of it."""

    def rules(commit, checkpoint, before, workflow):
        results = results_after(commit, checkpoint, before, workflow)
        return results | {"first": checkpoint} if (commit.view, commit.round) == (1, 0) else results

    monkeypatch.setattr(commit_ledger, "results_after", rules)
    monkeypatch.setattr(Plan, "result_names", ("last", "best", "first"))


def test_a_third_result_is_kept_written_and_recorded_like_the_others(first_is_a_result):
    outcome = run_job(Swarm(num_rounds=3))
    assert [(name, model and model["round"]) for name, model in outcome.models.items()] == [
        ("last", 2),
        ("best", None),
        ("first", 0),
    ]
    assert 3 * outcome.model("first")["w"] == pytest.approx(outcome.model("last")["w"])


def test_a_later_training_replaces_both_models_and_leaves_other_results(first_is_a_result):
    outcome = run_job(
        Swarm(num_rounds=2, key_metric="score"),
        Swarm(num_rounds=1, task_name_prefix="again"),
        evaluate=lambda weights, ctx: ccwf.Result(metrics={"score": 1.0}),
    )
    assert outcome.models["best"] is None
    assert 3 * outcome.model("first")["w"] == pytest.approx(outcome.model("last")["w"])


@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
def test_a_name_that_is_no_plain_file_name_is_refused_on_the_wire(message):
    good = message("site_2-means")
    assert decode_message(encode(good), type(good)) == good
    for name in ("", "../last", "a/b", "last.x", "Last", "last receipt", "last\n", "-a", "a" * 65):
        with pytest.raises(ProtocolError):
            decode_message(encode(message(name)), type(good))
