"""What the gate does with the results and the words of the job's code in a secure job."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

import ccwf
from ccwf.errors import NotAuthorized
from ccwf.execution.calls import Call, Outcome, Task
from ccwf.gate.own_figures import WARNINGS_STAY
from ccwf.gate.own_results import OwnResults
from ccwf.gate.rules import check_log_request
from ccwf.gate.task_gate import TaskGate
from ccwf.protocol.events import Logged, Warned
from ccwf.protocol.messages import LogLine, Progressed
from ccwf.protocol.policy import ALLOW_ALL, SiteRules
from ccwf.tensors.packed import pack

PLAN = SimpleNamespace(name="swarm", secure=True, min_clients=0, privacy=None)


def run_task(task, examples, *notes, rules=ALLOW_ALL):
    """Returns the outcome, the entries for the site's log, and all else that the gate passed on."""
    told = []
    gate = TaskGate("a", rules, [PLAN], told.append)

    async def code(call):
        for note in notes:
            gate.from_code(note)
        return Outcome(score=ccwf.Score(examples, {"loss": 0.25}))

    outcome = asyncio.run(gate.run(Call(task, "a", 0, 3), code))
    log = [message for message in told if isinstance(message, LogLine)]
    return outcome, log, [message for message in told if message not in log]


def test_logged_values_and_the_score_go_to_the_log_and_not_even_their_number_leaves():
    values = [Logged("a", "swarm", 3, "loss", 0.5, step) for step in range(50)]
    outcome, log, passed = run_task(Task.TRAIN, 20, *values)
    assert [entry.fields["step"] for entry in log[:-1]] == list(range(50))
    assert log[-1].fields == {"workflow": "swarm", "round": 3, "examples": 20, "metrics.loss": 0.25}
    assert set(passed) == {Progressed()} and len(passed) < 50
    assert outcome.score.examples == 20  # for the workflow to add up


def test_of_the_codes_warnings_only_the_fact_leaves():
    _, log, passed = run_task(Task.TRAIN, 20, *(Warned("a", "swarm", 3, f"{count} steps") for count in (17, 18)))
    assert [entry.event for entry in log[:2]] == ["17 steps", "18 steps"]
    assert passed == [Warned("a", "swarm", None, WARNINGS_STAY)]


@pytest.mark.parametrize("task", [Task.TRAIN, Task.EVALUATE])
def test_min_examples_gives_no_bound_on_the_count(task):
    outcome, log, passed = run_task(task, 7, rules=SiteRules(min_examples=10))
    assert outcome.score == ccwf.Score(refused="its policy keeps it back, and its log says why")
    assert "min_examples: 10" in log[-1].event
    assert passed == []


def test_the_log_stays_whatever_share_logs_says():
    check_log_request(ALLOW_ALL, "a", lambda: False)
    with pytest.raises(NotAuthorized, match="the logs of a secure job stay"):
        check_log_request(ALLOW_ALL, "a", lambda: True)


def test_a_result_is_found_at_any_depth_and_in_any_view_of_its_arrays():
    results = OwnResults(guards=True)
    trained = results.model_of(pack({"w": np.ones((2, 2)), "b": np.ones(2)}))
    weights = asyncio.run(trained.weights())
    circular = [1]
    circular.append(circular)
    results.refuse_in([circular, np.ones(2), ccwf.Model({"w": np.ones(2)}), {"text": "w"}], "the message")
    for result in (trained, weights, weights["w"].T[0], ccwf.Score(3), ccwf.Update(trained, ccwf.Score(3))):
        with pytest.raises(ccwf.Error, match=r"the message holds .* which a secure job keeps at its site"):
            results.refuse_in({"outer": [(0, result)]}, "the message")
