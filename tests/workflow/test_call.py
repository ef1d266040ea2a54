"""`call`: a workflow runs any function of the job. In memory, on a fake clock."""

import asyncio
import sys
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Swarm
from ccwf.errors import ProtocolError
from ccwf.execution.answer_checks import AnswerChecks
from ccwf.execution.call_values import NONE, Counted, PackedValue, value_for_workflow
from ccwf.execution.calls import Call, Outcome, Task
from ccwf.execution.disclosure import Disclosure
from ccwf.executors import FunctionExecutor
from ccwf.tensors.packed import pack
from ccwf.workflow.filters import Filter, TaskFilters
from tests.job.conftest import Job
from tests.support.federation import MODULE, SITES, run_job

AT_C = {"rules_at": {"c": {"min_examples": 10}}}


def own(run, **arguments):
    client = type("Client", (ccwf.ClientSideController,), {"run": run})
    return type("Own", (ccwf.ServerSideController,), {"client": client})(**arguments)


def run_calling(function, *workflows, story=None, **options):
    """Run a job whose module has `function` under the name `query`."""

    async def add_function(federation):
        sys.modules[MODULE].query = function
        if story:
            await story(federation)

    return run_job(*workflows, story=add_function, **options)


def results_of(function, value=None, *before, **options):
    """Call `function` at each site. Returns what each got, or its error's text, and the job's outcome."""
    found = {}

    async def run(self):
        try:
            found[self.site] = await self.call("query", value, 0)
        except ccwf.Error as error:
            found[self.site] = str(error)

    return found, run_calling(function, *before, own(run), **options)


def test_the_function_gets_a_copy_with_a_dict_for_each_model_and_may_return_one():
    array = np.arange(4.0)

    def query(value, ctx):
        value["array"] += 1
        value["model"]["w"] *= 2
        return value["array"][::2], value["plain"], ccwf.Model(value["model"]), ctx.seed

    plain = {"text": "é", 1: (None, b"\0", 2**70, {3})}
    found, outcome = results_of(query, {"array": array, "model": ccwf.Model({"w": array}), "plain": plain})
    changed, same, model, _ = found["a"]
    assert (outcome.error, array.tolist(), changed.tolist(), same) == (None, [0, 1, 2, 3], [1, 3], plain)
    assert asyncio.run(model.weights())["w"].tolist() == [0, 2, 4, 6]
    assert len({result[-1] for result in found.values()}) == len(SITES)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("other", None, "the workflow calls the function 'other', which the job's module lacks"),
        ("task:query", None, "call takes the name of a function"),
        ("query", [object()], "the value for query[0] is a object"),
        ("query", ccwf.Score(), "the value for query is a Score"),
        ("query", None, "the result of query is a Result"),
    ],
)
def test_a_mistake_is_named(name, value, words):
    async def run(self):
        await self.call(name, value, 0)

    assert words in run_calling(lambda value, ctx: ccwf.Result(), own(run)).error["message"]


def test_an_error_leaves_the_site_without_its_text_and_the_state_as_it_was():
    def query(fails, ctx):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        if fails:
            raise ValueError("patient 4711")
        return ctx.state["calls"]

    async def run(self):
        with pytest.raises(ccwf.Error):
            await self.call("query", True, 0)
        assert await self.call("query", False, 0) == 1
        await self.call("query", self.site == "b", 0)

    error = run_calling(query, own(run), disclosure=Disclosure()).error
    assert (error["site"], "4711" in error["message"]) == ("b", False)
    assert error["message"].startswith("ValueError") and "test_call.py:" in error["message"]


def counting(seen):
    """A workflow that calls twice in each round, and has the first site commit once all have."""

    async def run(self):
        for round in self.rounds:
            seen[self.site, round] = [await self.call("query", None, round) for _ in range(2)]
            await self.send(self.sites[0], ("done", round), None)
            if self.site == self.sites[0]:
                await self.gather(("done", round), self.sites)
                await self.commit(round, None, ccwf.Round())
                await self.send(self.sites, ("next", round), None)
            await self.receive(("next", round), self.sites[0])

    return run


def test_a_recovery_rolls_back_the_state_and_replaces_the_logged_values():
    seen = {}
    runs = Counter()

    def query(value, ctx):
        runs[ctx.site, ctx.round] += 1
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        ctx.log("calls", ctx.state["calls"])
        return ctx.state["calls"]

    async def story(federation):
        await federation.until(lambda: ("b", 2) in seen)
        federation.crash("b")
        federation.start("b")

    outcome = run_calling(query, own(counting(seen), num_rounds=4), story=story, task_seconds={"c": 5})
    assert (outcome.error, runs["b", 2]) == (None, 4)
    assert seen == {(site, round): [2 * round + 1, 2 * round + 2] for site in SITES for round in range(4)}
    assert [value["value"] for value in outcome.logged if value["site"] == "b"] == list(range(1, 9))


@pytest.mark.parametrize("on_error", ["fail", "absent"])
def test_with_on_error_absent_the_others_go_on_without_a_site_whose_call_fails(on_error):
    seen = {}
    workflow = own(counting(seen), num_rounds=2, min_clients=2, on_error=on_error)
    outcome = run_calling(lambda value, ctx: 1 / (ctx.site != "b"), workflow)
    if on_error == "fail":
        assert outcome.error["site"] == "b"
    else:
        assert (outcome.error, [list(round["absent"]) for round in outcome.rounds]) == (None, [["b"], ["b"]])


@pytest.mark.parametrize(
    ("returned", "reason"),
    [
        ({"examples": 10}, None),
        ({"examples": np.int64(10)}, None),
        ({"examples": np.array(10.0)}, None),
        (None, None),
        (Counted("text", 10), None),
        ({"examples": 9}, "comes from fewer examples"),
        ({"examples": 0}, "comes from fewer examples"),
        (Counted({"examples": 10}, 9), "comes from fewer examples"),
        (Counted({"examples": 10}, None), "gives no number of examples"),
        ({"examples": ["a row"] * 10}, "gives no number of examples"),
        ({"examples": np.array([10])}, "gives no number of examples"),
        ({"examples": 10.5}, "gives no number of examples"),
        ({"rows": 10}, "gives no number of examples"),
        (10, "gives no number of examples"),
    ],
)
def test_min_examples_holds_for_the_result_and_the_logged_values(returned, reason):
    def query(value, ctx):
        ctx.log("mean", 1.5)
        return returned

    found, outcome = results_of(query, **AT_C)
    assert found["a"] == (returned.value if isinstance(returned, Counted) else returned)
    assert ("c" in {value["site"] for value in outcome.logged}) == (reason is None and returned is not None)
    if reason is None:
        assert found["c"] == found["a"]
    else:
        assert "(min_examples: 10)" in found["c"] and found["c"].endswith(reason)
        assert any(w["site"] == "c" and "result of query was left out" in w["message"] for w in outcome.warnings)


def test_a_call_that_fails_within_a_task_group_fails_the_job():
    async def run(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(self.call("query", None, 0))

    assert "ZeroDivisionError" in run_calling(lambda value, ctx: 1 / 0, own(run)).error["message"]


def test_the_record_has_what_the_workflow_sends_of_a_result():
    async def run(self):
        result = await self.call("query", None, 0)
        await self.send("a", "count", result["examples"])
        await self.send("a", "whole", result)
        if self.site == "a":
            await self.gather("whole", self.sites)

    outcome = run_calling(lambda value, ctx: {"examples": 10, "sums": np.ones(3)}, own(run), records=True)
    sent = [(entry.kind, entry.about) for entry in outcome.sent["b"] if entry.to == "a"]
    assert sent == [("message", "('count',)"), ("model", "('whole',)")]


def figures(value, ctx):
    return {
        "examples": 5 * (1 + SITES.index(ctx.site)),
        "sums": np.ones(3),
        "rows": [(1, 2)],
        "levels": defaultdict(int, a=1),
        "counts": Counter(a=1),
        "model": ccwf.Model({"w": np.ones(2)}),
    }


@pytest.mark.parametrize(
    "mistake",
    [
        lambda self, result: self.send("a", "topic", {"examples": 0, "all": [result]}),
        lambda self, result: self.send("a", "topic", result["sums"][1:]),
        lambda self, result: self.send("a", "topic", result["rows"]),
        lambda self, result: self.send("a", "topic", result["rows"][0]),
        lambda self, result: self.send("a", "topic", result["levels"]),
        lambda self, result: self.send("a", "topic", result["counts"]),
        lambda self, result: self.commit(0, result["model"], ccwf.Round()),
        lambda self, result: self.commit(0, None, ccwf.Round(), state={"own": result}),
    ],
)
def test_a_secure_job_cannot_hand_on_a_result(mistake):
    async def run(self):
        await mistake(self, await self.call("query", None, 0))

    outcome = run_calling(figures, own(run), secure=True, records=True)
    assert "which a secure job keeps at its site" in outcome.error["message"]
    assert {entry.to for sent in outcome.sent.values() for entry in sent} == {"server"}


def test_a_secure_job_sums_results_and_does_not_say_whose_was_kept_back():
    totals = []

    async def run(self):
        try:
            result = await self.call("query", None, 0)
            await self.call("query", result, 0)  # its own model binds no masks, or this site's would not cancel
        except ccwf.Error as error:
            assert "min_examples" not in str(error)
            result = {"examples": 0, "sums": np.zeros(3)}
        totals.append(await self.sum("all", {name: result[name] for name in ("examples", "sums")}))
        await self.send("a", "total", totals[-1])

    outcome = run_calling(figures, own(run), secure=True, rules_at={"a": {"min_examples": 10}})
    assert (outcome.error, outcome.warnings) == (None, [])
    assert [(total["examples"], total["sums"].tolist()) for total in totals] == [(25, [2, 2, 2])] * 3


@pytest.mark.parametrize("at_b", [0.0, 1.0])
def test_in_a_secure_job_all_sites_must_have_given_the_same_models(at_b):
    async def run(self):
        model = ccwf.Model({"w": np.full(2, at_b * (self.site == "b"))})
        await self.sum("all", await self.call("query", model, 0))

    assert (run_calling(lambda model, ctx: model, own(run), secure=True).error is None) == (at_b == 0)


def test_a_job_with_filters_cannot_call(monkeypatch):
    filters = TaskFilters(returned={"train": (Filter(),)})
    monkeypatch.setattr(FunctionExecutor, "_filters_of", lambda self, site: filters)
    assert "a job with filters cannot use `call`" in results_of(lambda value, ctx: 1)[0]["a"]


@pytest.mark.parametrize("wrap", [lambda weights: [{"deep": weights}], ccwf.Model])
def test_local_tensors_are_not_given_to_a_function_and_cannot_be_returned(wrap):
    found = []

    def train(weights, ctx):
        ctx.cache["weights"] = {name: array + 1 for name, array in weights.items()}
        return ccwf.Result(weights=ctx.cache["weights"], examples=1)

    def query(model, ctx):
        return list(model) if model else wrap(ctx.cache["weights"])

    async def run(self):
        found.append(await self.call("query", await self.starting_model(), 0))
        with pytest.raises(ccwf.Error, match=r"weights\.local keeps at the site"):
            await self.call("query", None, 0)
        found.append((await self.evaluate(await self.starting_model(), 0)).metrics)

    outcome = run_calling(
        query,
        Swarm(num_rounds=1),
        own(run),
        model=lambda ctx: {"body": np.zeros(2), "head": np.zeros(1)},
        train=train,
        evaluate=lambda weights, ctx: ccwf.Result(metrics={"head": weights["head"][0]}),
        local=["head"],
    )
    assert (outcome.error, found.count(["body"]), found.count({"head": 1})) == (None, 3, 3)


@pytest.mark.parametrize(
    ("task", "value"),
    [(Task.CALL, None), (Task.EVALUATE, NONE), (Task.CALL, NONE._replace(models=(pack({"head": np.ones(1)}),)))],
)
def test_the_job_process_refuses_an_unfit_answer(tmp_path, task, value):
    job = replace(Job(tmp_path / "job").load(), local=("head",))
    with pytest.raises(ProtocolError):
        AnswerChecks(job, "a", share_logs=False, confined=True).outcome(Call(task, "a"), Outcome(value=value))


@pytest.mark.parametrize("body", [b"\xc1", b"\x92\xa5model\x00", b"\x92\xa5array\xa10"])
def test_a_malformed_value_is_refused(body):
    with pytest.raises(ProtocolError):
        value_for_workflow(PackedValue(body))


@pytest.mark.parametrize(
    ("executor", "words"),
    [
        ("executor: {module: task}", "'evalute', which the job's module lacks. Did you mean 'evaluate'?"),
        ("executor: {script: task.py}", "'evalute'. That takes a module which has it"),
        ("", "'evalute'. That takes a module which has it"),
    ],
)
def test_a_declared_function_is_looked_for_before_the_job_runs(tmp_path, executor, words):
    job = Job(tmp_path / "job")
    job.add(
        "asking.py",
        """
        import ccwf

        class Ask(ccwf.ServerSideController):
            function: str = "evalute"

            def needs(self):
                return {f"call:{self.function}"}
        """,
    )
    job.add("job.yaml", f"{executor}\nworkflows: [{{use: 'asking:Ask', name: ask}}]")
    assert f"ask calls the function {words}" in job.fault()
    if "module" in executor:
        assert job.load("ask.function=evaluate").model is None
