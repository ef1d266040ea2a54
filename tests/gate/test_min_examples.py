"""The site `c` has the rule `min_examples: 10`. All that its code makes from fewer holds the number SECRET."""

import asyncio
import struct

import numpy as np
import pytest

import ccwf
from ccwf.controllers.cross_site_eval import CrossSiteEval
from ccwf.controllers.cyclic import Cyclic
from ccwf.controllers.fedavg import FedAvg
from ccwf.controllers.swarm import Swarm
from ccwf.execution.calls import Call, Outcome, Task
from ccwf.executors import FunctionExecutor
from ccwf.gate.task_gate import TaskGate
from ccwf.protocol.events import Logged
from ccwf.protocol.messages import Progressed
from ccwf.protocol.policy import SiteRules
from ccwf.workflow.records import Score
from tests.support.federation import run_job

SECRET = 4711.25
FEW = 7
RULE = "its policy (min_examples: 10)"
AT_C = {"rules_at": {"c": {"min_examples": 10}}, "records": True}


def task(examples_at_c, with_weights=True):
    def function(weights, ctx):
        few = ctx.site == "c" and (examples_at_c is None or examples_at_c < 10)
        value = SECRET if few else 1.0
        ctx.log("loss", value)
        count = {} if examples_at_c is None else {"examples": examples_at_c if ctx.site == "c" else 20}
        trained = {"w": np.full(3, value - ctx.round % 2 * (not few), np.float32)} if with_weights else None
        return ccwf.Result(weights=trained, metrics={"accuracy": value}, **count)

    return function


def run_watched(*workflows, **options):
    """Run unsealed, and check that SECRET is in no frame, event, model or record of what left."""
    federations = []

    async def story(federation):
        federations.append(federation)

    outcome = run_job(*workflows, story=story, **AT_C | options)
    [federation] = federations
    frames = b"".join(frame.body for frame in federation.network.seen)
    assert b"start" in frames or b"grid" in frames  # so they can be read
    assert struct.pack("<f", SECRET) not in frames and struct.pack(">d", SECRET) not in frames
    assert str(SECRET) not in repr(federation.events) + repr(outcome.sent)
    assert all(np.all(model["w"] <= 1) for models in outcome.files.values() for model in models.values())
    return outcome


def warnings_of(outcome):
    return [(warning["site"], warning["message"]) for warning in outcome.warnings]


def test_without_the_rule_the_watch_finds_the_secret():
    with pytest.raises(AssertionError):
        run_watched(Swarm(private_p2p=False), train=task(FEW), rules_at={})


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])
def test_a_strict_job_fails_with_the_rule_and_not_the_count(workflow):
    error = run_watched(workflow(private_p2p=False), train=task(FEW)).error
    assert error["site"] == "c"
    assert f"{RULE} lets nothing leave that comes from fewer examples" in error["message"]
    assert str(FEW) not in error["message"]


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])
def test_a_tolerant_job_goes_on_without_the_update(workflow):
    outcome = run_watched(workflow(private_p2p=False, min_clients=2, num_rounds=3), train=task(FEW))
    assert outcome.model()["w"].tolist() == [1, 1, 1]
    for round in outcome.rounds:
        assert set(round["contributors"]) == {"a", "b"}
        assert RULE in round["absent"]["c"]
    assert not [score for entry in outcome.sent["c"] for score in entry.scores]
    assert not {"update", "score"} & {entry.kind for entry in outcome.sent["c"]}
    assert ("c", f"its update was left out: {RULE} lets nothing leave that comes from fewer examples") in warnings_of(
        outcome
    )


def test_as_many_examples_as_the_rule_asks_are_enough_and_their_logged_values_follow():
    outcome = run_job(Swarm(num_rounds=2), train=task(10), evaluate=task(10, False), **AT_C)
    assert [round["contributors"]["c"]["examples"] for round in outcome.rounds] == [10, 10]
    assert [name for entry in outcome.sent["c"] for name, _, _ in entry.logged] == ["loss"] * 4
    assert not outcome.warnings


def test_a_score_from_too_few_is_left_out_with_a_warning_even_in_a_strict_job():
    swarm = Swarm(private_p2p=False, num_rounds=3, key_metric="accuracy")
    outcome = run_watched(swarm, CrossSiteEval(private_p2p=False), train=task(10), evaluate=task(FEW, False))
    assert outcome.error is None
    assert all(set(round["scores"]) == {"a", "b"} and "c" in round["contributors"] for round in outcome.rounds)
    assert "'c': {'a'" not in repr(outcome.workflows[1])
    assert {message.partition(": its")[0] for _, message in warnings_of(outcome)} == {
        "its score was left out",
        "values that it logged were left out",
    }
    assert all(site == "c" and RULE in message for site, message in warnings_of(outcome))


def test_a_result_with_no_count_stays():
    def train(weights, ctx):
        return task(None)(weights, ctx)

    error = run_watched(Swarm(private_p2p=False), train=train).error
    assert f"{RULE} lets nothing leave for which the job's code gives no number of examples" in error["message"]


def test_a_site_with_no_examples_may_say_so_but_nothing_else():
    outcome = run_watched(Swarm(private_p2p=False), train=task(0), evaluate=task(0, False))
    assert outcome.error is None
    assert outcome.rounds[0]["contributors"]["c"]["examples"] == 0


def test_an_own_model_from_too_few_is_not_offered_for_scoring():
    swarm = Swarm(private_p2p=False, min_clients=2)
    outcome = run_watched(swarm, CrossSiteEval(private_p2p=False), train=task(FEW), evaluate=task(10, False))
    assert outcome.error is None
    assert "c" in outcome.workflows[1]["absent"]


@pytest.mark.parametrize(("counts", "leaves"), [([FEW, 10, 10], False), ([10, FEW, 10], False), ([10, 10, 0], True)])
def test_a_submitted_model_may_be_of_any_round_so_all_must_have_had_enough(monkeypatch, counts, leaves):
    def train(weights, ctx):
        return task(counts[ctx.round])(weights, ctx)

    def answer(self, task, weights, ctx, execute=FunctionExecutor.execute):
        if task != "submit_model":
            return execute(self, task, weights, ctx)
        return ccwf.Result(weights={"w": np.full(3, SECRET if ctx.site == "c" and not leaves else 1, np.float32)})

    monkeypatch.setattr(FunctionExecutor, "load", lambda self, ctx: {"train", "evaluate", "submit_model"})
    monkeypatch.setattr(FunctionExecutor, "execute", answer)
    workflows = Swarm(private_p2p=False, min_clients=2, num_rounds=3), CrossSiteEval(private_p2p=False)
    outcome = run_watched(*workflows, train=train, evaluate=task(10, False))
    assert outcome.error is None
    assert ("c" in outcome.workflows[1]["absent"]) != leaves


def test_a_column_with_too_few_values_is_described_as_empty_and_no_count_leaves(tmp_path):
    rows = [f"{age},{'yes' if age < FEW else ''}" for age in range(10)]
    (tmp_path / "t.csv").write_text("\n".join(["age,hiv", *rows]))

    def described(min_examples):
        said = []
        gate = TaskGate("c", SiteRules(min_examples=min_examples), [Plan], said.append)
        ccwf.Context(_on_table=gate.from_code).table(tmp_path / "t.csv")
        return [(column.holds, column.case, column.filled) for column in said[0].columns]

    assert described(0) == [("numbers", None, 0), ("text", "lower case", 0)]
    assert described(10) == [("numbers", None, 0), (None, None, 0)]


def test_the_rule_holds_after_the_sites_process_is_killed():
    async def story(federation):
        await federation.committed(1)
        federation.kill_process("c")

    outcome = run_job(Swarm(min_clients=2, num_rounds=5), train=task(FEW), story=story, **AT_C)
    assert outcome.model()["w"].tolist() == [1, 1, 1]
    assert not any("c" in round["contributors"] for round in outcome.rounds)


class Plan:
    name = "swarm"
    min_clients = 0
    secure = False
    privacy = None


def logged(call, value):
    return Logged("c", "swarm", call.round, "loss", value, None, call.label)


def test_a_logged_value_goes_with_the_verdict_on_its_own_task_whenever_it_comes():
    said = []
    gate = TaskGate("c", SiteRules(min_examples=10), [Plan], said.append)
    small, large, later = Call(Task.TRAIN, "c", round=0), Call(Task.EVALUATE, "c", round=0), Call(Task.TRAIN, "c", 0, 1)

    def run(call, examples, *values):
        async def work(call):
            for value in values:
                gate.from_code(value)
            return Outcome(score=Score(examples))

        asyncio.run(gate.run(call, work))

    run(small, FEW, logged(small, SECRET))
    gate.from_code(logged(small, SECRET))  # as a script logs after it has sent its result
    run(large, 10, logged(small, SECRET), *[logged(large, 1)] * 50)
    run(later, FEW, logged(large, 2))
    assert [note.value for note in said if isinstance(note, Logged)] == [1] * 50 + [2]
    assert 1 <= said.count(Progressed()) < 50


def test_a_value_that_is_logged_after_its_result_was_kept_back_is_warned_of():
    said = []
    gate = TaskGate("c", SiteRules(min_examples=10), [Plan], said.append)

    async def work(call):
        return Outcome(score=Score(FEW))

    asyncio.run(gate.run(call := Call(Task.TRAIN, "c"), work))
    gate.from_code(logged(call, SECRET))
    [warning] = said
    assert warning.message.startswith(f"values that it logged were left out: {RULE}")


def test_what_a_task_logged_before_it_failed_stays():
    said = []
    gate = TaskGate("c", SiteRules(min_examples=10), [Plan], said.append)

    async def work(call):
        gate.from_code(logged(call, SECRET))
        raise ccwf.Error("it broke")

    with pytest.raises(ccwf.Error):
        asyncio.run(gate.run(Call(Task.TRAIN, "c"), work))
    assert not any(isinstance(note, Logged) for note in said)
