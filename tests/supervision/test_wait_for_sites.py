"""`wait_for_sites` in memory, on a fake clock. tests/deployment/test_waiting.py has the queue's part in it."""

import asyncio
from collections import Counter
from functools import cache

import numpy as np
import pytest

from ccwf.controllers import Cyclic, Swarm
from ccwf.protocol.order import Order
from ccwf.supervision.waiting.rules import TIME_TO_DIAL
from tests.support.federation import SITES, add_rank, run_job

INTERVAL = 10
QUICK = {"max_status_report_interval": INTERVAL}
DAY = 86400
FIVE = (*SITES, "d", "e")
ABNORMAL = "FINISHED:ABNORMAL"
ONE_WAIT = ["waiting_for_sites", "sites_back"]


def with_momentum(weights, ctx):
    ctx.state["momentum"] = ctx.state.get("momentum", np.zeros(3, np.float32)) / 2 + ctx.seed % 7
    return add_rank({"w": weights["w"] + ctx.state["momentum"]}, ctx)


def now():
    return asyncio.get_running_loop().time()


def kinds(outcome):
    return [event["kind"] for event in outcome.events]


async def waiting(federation):
    await federation.until(lambda: federation.ledger.is_waiting or federation.over)
    assert not federation.over, federation.events[-1]


def run_slowly(workflow, story=None, sites=SITES, **options):
    """A task takes a second, so that a fault after a commit strikes the next round."""
    options = {"train": with_momentum, "wait_for_sites": DAY} | options
    return run_job(workflow, sites=sites, story=story, task_seconds=dict.fromkeys(sites, 1), **options)


@cache
def undisturbed(kind, secure):
    return run_slowly(kind(num_rounds=20, **QUICK), secure=secure)


@pytest.mark.parametrize("restarted", [(), ("server",)])
@pytest.mark.parametrize(("kind", "secure"), [(Swarm, False), (Cyclic, False), (Swarm, True)])
def test_a_strict_job_whose_sites_are_all_cut_off_for_ten_intervals_ends_with_the_same_bytes(kind, secure, restarted):
    trained = Counter()

    def train(weights, ctx):
        trained[ctx.site, ctx.round] += 1
        return with_momentum(weights, ctx)

    async def story(federation):
        await federation.committed(9)
        processes = dict(federation.roles)
        federation.network.cut.update(SITES)
        await asyncio.sleep(5 * INTERVAL)
        federation.crash(*restarted)
        federation.start(*restarted)
        await asyncio.sleep(5 * INTERVAL)
        assert federation.ledger.is_waiting
        federation.network.cut.clear()
        await federation.until(lambda: federation.over)
        assert all(federation.roles[site] is processes[site] for site in SITES), "a script would lose its variables"

    outcome = run_slowly(kind(num_rounds=20, **QUICK), story, train=train, secure=secure)
    calm = undisturbed(kind, secure)
    assert outcome.model()["w"].tobytes() == calm.model()["w"].tobytes()
    assert (kinds(outcome), outcome.warnings) == (ONE_WAIT, calm.warnings)
    assert [entry["round"] for entry in outcome.rounds] == list(range(20))
    assert set(trained.values()) == {1}


@pytest.mark.parametrize(
    "arguments", [{}, {"min_clients": 2}, {"max_status_report_interval": 20, "progress_timeout": 15}]
)
def test_without_it_the_loss_of_the_servers_uplink_fails_the_job_and_no_site_is_blamed(arguments):
    async def story(federation):
        await federation.committed(0)
        federation.network.cut.add("server")

    outcome = run_slowly(Swarm(num_rounds=9, **QUICK | arguments), story, wait_for_sites=0)
    assert (outcome.status, outcome.error["site"]) == (ABNORMAL, None)
    assert "the server's own network connection" in outcome.error["message"]
    assert "waiting_for_sites" not in kinds(outcome)


def test_a_site_may_vanish_at_any_step_from_the_config_task_to_the_end_task():
    def run(story=None):
        return run_job(Swarm(num_rounds=1, **QUICK), train=with_momentum, story=story, wait_for_sites=DAY)

    calm = run()
    waited_at = set()
    for step in range(0, len(calm.trace), len(calm.trace) // 10):

        async def story(federation, step=step):
            await federation.after_messages(step)
            federation.crash("a")
            await asyncio.sleep(3 * INTERVAL)
            ledger = federation.ledger
            if ledger.is_waiting:
                waited_at.add("closing" if ledger.final else "running" if ledger.begun else "configuring")
            federation.start("a")

        assert run(story).model()["w"].tobytes() == calm.model()["w"].tobytes()
    assert waited_at == {"configuring", "running", "closing"}


@pytest.mark.parametrize("timeout", ["configure_task_timeout", "progress_timeout"])
def test_another_timeout_that_an_absent_site_runs_out_first_makes_the_job_wait_too(timeout):
    async def story(federation):
        if timeout == "progress_timeout":
            await federation.committed(0)
        federation.network.cut.add("b")
        await waiting(federation)
        federation.network.cut.clear()

    outcome = run_slowly(Swarm(num_rounds=3, max_status_report_interval=20, **{timeout: 15}), story)
    assert (outcome.error, kinds(outcome)) == (None, ONE_WAIT)
    assert timeout in outcome.events[0]["detail"]


def test_a_tolerant_job_waits_only_until_it_has_min_clients_again():
    async def story(federation):
        await federation.committed(0)
        federation.crash("b", "c")
        await waiting(federation)
        federation.start("c")

    outcome = run_slowly(Swarm(num_rounds=4, min_clients=2, **QUICK), story)
    assert (outcome.error, list(outcome.rounds[-1]["contributors"])) == (None, ["a", "c"])


def test_a_job_with_enough_sites_does_not_try_again_until_a_holder_of_its_checkpoint_is_back():
    async def story(federation):
        await federation.committed(1)
        holders = federation.ledger.checkpoint.holders
        federation.crash(*holders)
        await waiting(federation)
        await asyncio.sleep(5 * INTERVAL)
        federation.start(holders[0])

    outcome = run_slowly(Swarm(num_rounds=4, min_clients=2, **QUICK), story, FIVE)
    assert (outcome.error, [kind for kind in kinds(outcome) if kind in ONE_WAIT]) == (None, ONE_WAIT)


def test_a_job_that_has_trained_to_its_end_waits_for_its_only_result_site():
    async def story(federation):
        await federation.committed(0)
        federation.crash("c")
        await waiting(federation)
        assert federation.ledger.final
        await asyncio.sleep(2 * INTERVAL)
        federation.start("c")

    outcome = run_slowly(Swarm(num_rounds=3, min_clients=2, result_clients=["c"], **QUICK), story)
    assert (outcome.error, outcome.models["last"]["sites"], kinds(outcome).count("sites_back")) == (None, ["c"], 1)


def test_the_job_fails_when_its_time_is_up_however_often_the_server_has_restarted():
    limit = 4 * TIME_TO_DIAL

    async def story(federation):
        await federation.committed(1)
        federation.crash("b")
        await waiting(federation)
        began = now()
        for _ in range(3):
            await asyncio.sleep(TIME_TO_DIAL - 1)
            federation.crash("server")
            federation.start("server")
        await federation.until(lambda: federation.ledger.outcome is not None)
        assert now() - began == pytest.approx(limit)
        await federation.until(lambda: federation.over)
        assert not any(federation.slots[site].running for site in "ac")

    outcome = run_slowly(Swarm(num_rounds=9, **QUICK), story, wait_for_sites=limit)
    assert (outcome.status, outcome.error["site"], outcome.error["round"]) == (ABNORMAL, "b", 2)
    assert outcome.error["message"].startswith("b did not come back within wait_for_sites (120 s)")
    assert outcome.models["last"]["round"] == 1


def test_a_server_that_was_down_for_longer_than_the_limit_gives_the_sites_time_to_dial():
    async def story(federation):
        await federation.committed(0)
        federation.network.cut.add("server")
        await waiting(federation)
        federation.crash("server")
        await asyncio.sleep(60)
        federation.start("server")
        await asyncio.sleep(5)
        federation.network.cut.clear()

    assert run_slowly(Swarm(num_rounds=3, **QUICK), story, wait_for_sites=40).error is None


def test_a_site_that_comes_and_goes_neither_extends_the_limit_nor_makes_the_job_spin():
    async def story(federation):
        await federation.committed(0)
        federation.network.cut.add("b")
        await waiting(federation)
        began = now()
        while not federation.over:
            federation.network.cut.clear()
            await federation.until(lambda: not federation.ledger.is_waiting)
            federation.network.cut.add("b")
            await federation.until(lambda: federation.ledger.is_waiting or federation.over)
        assert 400 <= now() - began < 400 + 2 * INTERVAL

    outcome = run_slowly(Swarm(num_rounds=9, **QUICK), story, wait_for_sites=400)
    assert outcome.error["message"].endswith("no round was committed within wait_for_sites (400 s)")
    assert 3 < kinds(outcome).count("sites_back") <= 8  # where the interval alone would allow 40


def test_each_commit_gives_the_job_its_whole_time_again():
    async def story(federation):
        for round in (0, 3):
            await federation.committed(round)
            federation.network.cut.add("b")
            await asyncio.sleep(INTERVAL + 20)
            federation.network.cut.clear()

    outcome = run_slowly(Swarm(num_rounds=6, **QUICK), story, wait_for_sites=30)
    assert (outcome.error, kinds(outcome)) == (None, 2 * ONE_WAIT)


@pytest.mark.parametrize("fault", ["the code raises", "a process is killed", "a step hangs"])
def test_a_job_does_not_wait_for_what_no_site_could_mend_by_coming_back(fault):
    def train(weights, ctx):
        assert fault != "the code raises" or ctx.round == 0
        return add_rank(weights, ctx)

    async def story(federation):
        await federation.committed(0)
        if fault == "a process is killed":
            federation.kill_process("b")
        federation.task_seconds["b"] = 1000

    outcome = run_slowly(Swarm(num_rounds=9, progress_timeout=30, **QUICK), story, train=train)
    assert outcome.error is not None and "waiting_for_sites" not in kinds(outcome)


def test_a_paused_process_makes_way_for_another_job_and_the_same_attempt_starts_anew_there():
    async def story(federation):
        await federation.committed(1)
        processes = dict(federation.roles)
        federation.network.cut.add("b")
        await waiting(federation)
        async with federation.slots["a"].hold(Order("other", "other", "0" * 64, {}, SITES, 2, 0, {})):
            federation.network.cut.clear()
        await federation.until(lambda: federation.over)
        assert [site for site in processes if federation.roles[site] is not processes[site]] == ["a"]

    outcome = run_slowly(Swarm(num_rounds=4, **QUICK), story)
    assert outcome.model()["w"].tobytes() == run_slowly(Swarm(num_rounds=4, **QUICK)).model()["w"].tobytes()
    assert outcome.events[-1]["detail"].startswith("it restarted while the job waited")


def test_an_abort_ends_the_wait_and_the_processes_also_at_a_site_that_hears_of_it_late():
    async def story(federation):
        await federation.committed(1)
        federation.network.cut.add("b")
        await waiting(federation)
        federation.machines["server"].end.abort("enough")
        await federation.until(lambda: federation.over)
        assert [site for site in SITES if federation.slots[site].running] == ["b"]
        federation.network.cut.clear()
        await asyncio.sleep(INTERVAL)
        assert not federation.slots["b"].running

    outcome = run_slowly(Swarm(num_rounds=9, **QUICK), story)
    assert (outcome.status, outcome.error["message"], outcome.error["round"]) == ("FINISHED:ABORTED", "enough", 2)


def test_a_running_job_says_whom_it_waits_for():
    async def story(federation):
        async def delayed_by(seconds):
            await asyncio.sleep(seconds)
            return federation.machines["server"].end.delayed_by()

        assert await delayed_by(2) == {"c": "no answer to the config task yet"}
        await federation.committed(0)
        assert await delayed_by(2) == {}
        federation.task_seconds["b"] = 30
        assert list(await delayed_by(20)) == ["b"]
        federation.task_seconds["b"] = 1
        await federation.committed(federation.ledger.checkpoint.round + 1)
        federation.network.cut.add("a")
        assert (await delayed_by(INTERVAL / 2 + 1))["a"].startswith("no report for")
        federation.network.cut.clear()

    assert run_slowly(Swarm(num_rounds=6, **QUICK), story, load_seconds={"c": 4}).error is None
