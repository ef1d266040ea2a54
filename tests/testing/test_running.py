import asyncio
import gc
import signal
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import ccwf
from ccwf.testing import Delay, Lose, Restart, run_job, run_workflow

SITES = ["site-1", "site-2", "site-3"]


def workflow(run, **arguments):
    class Mine(ccwf.ServerSideController):
        client = type("MineClient", (ccwf.ClientSideController,), {"run": run})

    return Mine(**arguments)


def count(value, ctx):
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    ctx.cache["calls"] = ctx.cache.get("calls", 0) + 1
    return [ctx.state["calls"], ctx.cache["calls"]]


async def roll_call(self):
    """Its output has each round's replies. The first site waits 10 s for them."""
    history = self.checkpoint.state["history"] if self.checkpoint else []
    for round in self.rounds:
        leader = self.sites[0]
        if self.site == leader:
            await self.send(self.sites, ("go", round), None)
        await self.receive(("go", round), leader)
        await self.send(leader, round, await self.call("count", None, round))
        if self.site == leader:
            history = [*history, await self.gather(round, self.sites, timeout=10)]
            await self.commit(round, None, state={"history": history}, output=history)


def calls(*faults, timing=0, **arguments):
    mine = workflow(roll_call, num_rounds=4, **arguments)
    return run_workflow(mine, functions={"count": count}, faults=faults, timing=timing).output("mine")


def rounds_of(site, history):
    return [round for round, replies in enumerate(history) if site in replies]


@pytest.mark.parametrize(
    ("site", "round", "back", "timing"),
    [("site-2", 0, None, 0), ("site-1", 3, None, 1), ("site-1", 1, 2, 2), ("site-3", 0, 3, 3)],
)
def test_a_lost_site_is_missing_from_exactly_its_rounds(site, round, back, timing):
    history = calls(Lose(site, round, back=back), min_clients=2, timing=timing)
    present = [each for each in range(4) if not round <= each < (back or 4)]
    assert rounds_of(site, history) == present
    assert [history[each][site][0] for each in present] == list(range(1, len(present) + 1))


def test_a_restart_rolls_the_state_back_and_empties_the_cache():
    history = calls(Restart("site-2", 2))
    assert [replies["site-2"] for replies in history] == [[1, 1], [2, 2], [3, 1], [4, 2]]


def test_the_server_and_a_site_can_restart_in_the_last_round():
    history = calls(Restart("server", 3), Restart("site-1", 3))
    assert history[3]["site-1"] == [4, 1]


@pytest.mark.parametrize(("seconds", "rounds"), [(9, [0, 1, 2, 3]), (11, [0, 2, 3])])
def test_a_delay_is_in_seconds_of_the_workflows_clock(seconds, rounds):
    assert rounds_of("site-3", calls(Delay("site-3", 1, seconds))) == rounds


def test_a_fault_can_name_a_later_workflow():
    mine = workflow(roll_call, min_clients=2)
    result = run_workflow(mine, mine, functions={"count": count}, faults=[Lose("site-3", 0, workflow="mine-2")])
    assert [list(result.output(name)[0]) for name in ("mine", "mine-2")] == [SITES, SITES[:2]]


def test_a_strict_workflow_fails_without_a_site():
    with pytest.raises(ccwf.Error, match=r"the job failed.*site-2"):
        calls(Lose("site-2", 1))


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (Lose("site2", 1), "Did you mean 'site-2'"),
        (Lose("server", 1), "can only be restarted"),
        (Restart("site-1", 4), "the rounds of mine are 0 to 3"),
        (Restart("site-1", 1, workflow="yours"), "the job's workflows are 'mine'"),
        (Lose("site-1", 2, back=2), "back must be a later round"),
        (Delay("site-1", 1, float("inf")), "seconds must be a number"),
        ("site-1", "faults must be a list of Lose"),
    ],
)
def test_a_fault_that_cannot_happen_is_refused(fault, complaint):
    with pytest.raises(ccwf.ConfigError, match=complaint):
        calls(fault)


def test_a_fault_that_never_came_fails_the_test():
    async def run(self):
        pass

    with pytest.raises(ccwf.Error, match="never happened, since the workflow did not commit round 0"):
        run_workflow(workflow(run), faults=[Restart("site-1", 0)])


def test_a_site_that_is_down_cannot_be_restarted():
    with pytest.raises(ccwf.Error, match="site-2 is down already"):
        calls(Lose("site-2", 1), Restart("site-2", 2), min_clients=2)


def test_a_deadlock_says_who_waits_for_what():
    async def run(self):
        if self.site != "site-3":
            await self.receive(("model", 0), "site-2" if self.site == "site-1" else "site-1")

    with pytest.raises(ccwf.Error) as caught:
        run_workflow(workflow(run, progress_timeout=10**9))
    assert "site-1 (waiting for site-2 on ('model', 0))" in str(caught.value)
    assert "site-2 (waiting for site-1 on ('model', 0))" in str(caught.value)


def test_a_long_wait_with_an_end_is_no_deadlock():
    async def run(self):
        if self.site == "site-1":
            await self.gather("never", ["site-2"], timeout=500)
            await asyncio.sleep(500)
            await self.send(self.sites, "at last", await asyncio.to_thread(len, "abc"))
        assert await self.receive("at last", "site-1") == 3

    run_workflow(workflow(run))


@pytest.mark.parametrize("where", ["workflow", "function"])
def test_an_exception_is_the_cause_of_the_failure(where):
    error = KeyError("mine")

    def fail(*_):
        raise error

    async def run(self):
        fail() if where == "workflow" else await self.call("fail", None, 0)

    with pytest.raises(ccwf.Error, match=r"the job failed.*KeyError") as caught:
        run_workflow(workflow(run), functions={"fail": fail})
    assert caught.value.__cause__ is error
    result = run_workflow(workflow(run), functions={"fail": fail}, check=False)
    assert result.status == "FINISHED:EXECUTION_EXCEPTION"


async def total(self):
    own = await self.call("read", None, 0)
    summed = await self.sum("total", own)
    if self.site == self.sites[0]:
        await self.commit(0, None, output=int(summed["examples"]), final=True)


def read(value, ctx):
    return {"examples": int(ctx.data.read_text()) * ctx.params["factor"]}


@pytest.fixture
def summing(tmp_path):
    for number, site in enumerate(SITES, 1):
        (tmp_path / site).write_text(str(number))
    return {"functions": {"read": read}, "data": tmp_path / "{site}", "params": {"factor": 10}, "secure": True}


def test_a_secure_sum_of_the_sites_data_outlasts_a_restart(summing):
    assert run_workflow(workflow(total), **summing, faults=[Restart("site-2", 0)]).output("mine") == 60


def test_the_sites_follow_a_policy(summing, tmp_path):
    (policy := tmp_path / "settings.yaml").write_text("policy: {min_examples: 15}")
    with pytest.raises(ccwf.Error, match=r"site-1.*kept back"):
        run_workflow(workflow(total), **summing, policy=policy)


def test_a_secure_job_keeps_a_sites_own_result_from_leaving(summing):
    async def leak(self):
        await self.send("site-1", "own", await self.call("read", None, 0))

    with pytest.raises(ccwf.Error, match="secure"):
        run_workflow(workflow(leak), **summing)


def test_sites_share_no_settings():
    async def run(self):
        self.settings.result_clients.append(self.site)
        await self.sum("all have", {"appended": 1})
        assert self.settings.result_clients == ["site-1", self.site]

    run_workflow(workflow(run, result_clients=["site-1"]))


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        ({"starting_client": "north"}, {}, "mine: starting_client names 'north'"),
        ({"min_clients": 2}, {"secure": True}, "a secure job cannot have min_clients"),
        ({}, {"secure": True, "sites": 2}, "at least 3 sites"),
        ({}, {"train": "task.train"}, "train must be a function"),
        ({}, {"params": 3}, "params must be a dict"),
        ({}, {"seed": "a"}, "seed must be a whole number"),
        ({}, {"timing": [1]}, "timing must be a whole number"),
    ],
)
def test_objects_get_the_checks_of_a_folder(arguments, options, complaint):
    with pytest.raises(ccwf.ConfigError, match=complaint):
        run_workflow(workflow(total, **arguments), **options)


def test_a_class_a_run_that_is_not_async_and_a_missing_function_are_refused():
    with pytest.raises(ccwf.ConfigError, match=r"such as Mine\(\)"):
        run_workflow(ccwf.ServerSideController)
    with pytest.raises(ccwf.ConfigError, match="async def run"):
        run_workflow(workflow(lambda self: None))
    with pytest.raises(ccwf.ConfigError, match=r"needs the argument train="):
        run_workflow(ccwf.Training(), model={"w": np.zeros(1)})


def test_it_runs_where_a_loop_is_running_as_in_a_notebook():
    async def cell():
        return calls()

    assert rounds_of("site-1", asyncio.run(cell())) == [0, 1, 2, 3]


def test_ctrl_c_in_a_notebook_ends_the_run():
    rounds = []

    def interrupt(round, ctx):
        rounds.append(round)
        if len(rounds) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def run(self):
        for round in self.rounds:
            await self.call("interrupt", round, round)

    async def cell():
        with pytest.raises(KeyboardInterrupt):
            run_workflow(workflow(run, num_rounds=5000), functions={"interrupt": interrupt})

    earlier = signal.signal(signal.SIGINT, lambda *_: signal.default_int_handler(signal.SIGINT, None))  # as a kernel's
    try:
        asyncio.run(cell())
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert max(rounds) < 4999


@pytest.mark.parametrize("under_pytest", [False, True])
def test_a_folder_leaves_no_modules_and_its_files_go_with_the_result(tmp_path, monkeypatch, under_pytest):
    if under_pytest:  # which puts a test's folder first on the path
        monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "own_task", of_another_job := types.ModuleType("own_task"))
    (tmp_path / "job.yaml").write_text("model: own_task:model\nexecutor: {module: own_task}\nworkflows: [{use: swarm}]")
    (tmp_path / "step.txt").write_text("2")
    (tmp_path / "own_task.py").write_text(
        "import ccwf, numpy, pathlib\n"
        "def model(ctx): return {'w': numpy.zeros(1)}\n"
        "def train(weights, ctx):\n"
        "    return ccwf.Result(weights={'w': weights['w'] + int(pathlib.Path('step.txt').read_text())}, examples=1)\n"
    )
    before = Path.cwd(), list(sys.path)
    result = run_job(tmp_path, overrides={"swarm.num_rounds": 2})
    assert result.model()["w"].tolist() == [4]
    assert (Path.cwd(), sys.path) == before
    assert sys.modules["own_task"] is of_another_job
    assert not (tmp_path / "__pycache__").exists()
    directory = result.directory
    del result
    gc.collect()
    assert not directory.exists()


def test_a_job_of_scripts_is_refused(tmp_path):
    (tmp_path / "job.yaml").write_text("model: train:model\nexecutor: {script: train.py}\nworkflows: [{use: swarm}]")
    (tmp_path / "train.py").write_text("import ccwf.client\ndef model(ctx): ...")
    with pytest.raises(ccwf.ConfigError, match=r"Give this one to ccwf\.simulate"):
        run_job(tmp_path)
