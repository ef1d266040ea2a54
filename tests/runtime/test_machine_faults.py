"""No fault of one site's machine ends a tolerant job, and a strict one names the site. In memory, on a fake clock."""

import asyncio
import errno
import re
from pathlib import Path

import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.gate.record import SentRecord
from ccwf.protocol.events import Notice, SiteActive
from ccwf.protocol.messages import Blocked, Frozen
from ccwf.supervision.attendance.setbacks import MAX_SETBACKS, MAX_SETBACKS_IF_NEEDED
from tests.runtime.test_recovery import (
    ABNORMAL,
    FIVE,
    INTERVAL,
    STEP,
    contributors,
    first_is_best,
    flip_a_bit,
    freeze,
    kinds,
    now,
    thaw,
    with_momentum,
)
from tests.support.federation import SITES, add_rank, run_job
from tests.support.network import JOB

SLOW = dict.fromkeys(SITES, 40)  # so that a few rounds outlast a suspended site's pause
TIMEOUT = 100
HANG = 10**9


def noticed(federation, kind):
    return federation.until(lambda: any(isinstance(e, Notice) and e.kind == kind for e in federation.events))


def restarting_in_each_step(*victims, culprit="b"):
    """The options of a job in which `culprit` takes down the `victims` whenever it trains round 1 or a later one."""
    federations = []

    def restart():
        federations[0].crash(*victims)
        federations[0].start(*victims)

    def train(weights, ctx):
        if ctx.site == culprit and ctx.round >= 1 and not federations[0].over:
            asyncio.get_running_loop().call_soon(restart)
        return add_rank(weights, ctx)

    async def story(federation):
        federations.append(federation)

    return {"train": train, "story": story, "task_seconds": STEP}


@pytest.mark.parametrize("victims", [["b"], ["b", "server"]])
def test_a_tolerant_job_goes_on_without_a_site_in_a_restart_loop(victims):
    outcome = run_job(Swarm(num_rounds=3, min_clients=2), **restarting_in_each_step(*victims))
    assert (outcome.error, contributors(outcome)) == (None, ["abc", "ac", "ac"])
    assert f"more than {MAX_SETBACKS} times without a commit" in outcome.rounds[1]["absent"]["b"]
    assert kinds(outcome).count(("site_restarted", "b")) <= MAX_SETBACKS + 1


@pytest.mark.parametrize("min_clients", [0, 3])
def test_a_restart_loop_fails_a_job_that_needs_the_site(min_clients):
    outcome = run_job(Swarm(num_rounds=3, min_clients=min_clients), **restarting_in_each_step("b"))
    assert (outcome.status, outcome.error["site"]) == (ABNORMAL, "b")
    assert "it restarted, and it has interrupted the job more than 10 times" in outcome.error["message"]
    assert kinds(outcome) == [("site_restarted", "b")] * MAX_SETBACKS_IF_NEEDED


def test_the_count_of_a_sites_restarts_outlasts_the_server():
    async def story(federation):
        await federation.committed(0)
        federation.task_seconds["a"] = 1000
        for _ in range(2):
            for _ in range(6):
                federation.crash("b")
                federation.start("b")
                await asyncio.sleep(3)
            federation.crash("server")
            federation.start("server")
            await asyncio.sleep(3)

    error = run_job(Swarm(num_rounds=3), story=story, task_seconds=dict(STEP)).error
    assert (error["site"], "more than 10 times" in error["message"]) == ("b", True)


def test_a_server_in_a_restart_loop_fails_the_job_and_a_resume_goes_on():
    async def story(federation):
        await federation.committed(0)
        federation.task_seconds["a"] = 1000
        await asyncio.sleep(10)  # for the round that had begun
        for _ in range(MAX_SETBACKS_IF_NEEDED + 1):
            assert not federation.over
            federation.crash("server")
            federation.start("server")
            await asyncio.sleep(10)
        failure = federation.events[-1].failure
        assert (failure.site, "restart loop" in failure.message) == ("server", True)
        federation.resume()

    assert run_job(Swarm(num_rounds=3), story=story, task_seconds=dict(STEP)).error is None


def test_restarts_with_commits_between_them_never_add_up():
    async def story(federation):
        for round in range(MAX_SETBACKS + 2):
            await federation.committed(round)
            federation.kill_process("b")

    outcome = run_job(Swarm(num_rounds=7, min_clients=2), story=story, task_seconds=STEP)
    assert contributors(outcome) == ["abc"] * 7


def test_a_site_whose_new_process_never_loads_holds_up_a_tolerant_job_only_for_the_config_timeout():
    async def story(federation):
        await federation.committed(0)
        federation.load_seconds["b"] = HANG
        federation.crash("b")
        federation.start("b")
        await federation.committed(1)
        assert now() < 320

    outcome = run_job(Swarm(num_rounds=2, min_clients=2), story=story, task_seconds=STEP, load_seconds={"a": 1})
    assert "not configured within configure_task_timeout" in outcome.rounds[1]["absent"]["b"]


def set_frozen(federation, site, frozen):
    (freeze(federation, site) if frozen else thaw(federation))
    federation.machines[site].end._jobs[JOB].reporter.from_job_process(Frozen(frozen))


def test_a_tolerant_job_goes_on_without_a_frozen_process_and_takes_it_back_when_it_wakes():
    async def story(federation):
        await federation.committed(0)
        set_frozen(federation, "b", True)
        await federation.committed(3)
        assert now() < INTERVAL + 20
        set_frozen(federation, "b", False)

    outcome = run_job(Swarm(num_rounds=8, min_clients=2), story=story, task_seconds=STEP)
    assert kinds(outcome) == [("site_lost", "b"), ("site_returned", "b")]
    assert "its job process was frozen" in outcome.rounds[2]["absent"]["b"]
    assert contributors(outcome)[-1] == "abc"


def test_a_strict_job_waits_for_a_frozen_process_until_progress_timeout_and_names_only_that():
    async def story(federation):
        await federation.committed(0)
        await asyncio.sleep(5)  # b has trained, and waits like the others
        set_frozen(federation, "b", True)

    outcome = run_job(Swarm(num_rounds=3), story=story, task_seconds=STEP | {"c": 10})
    assert outcome.error["site"] == "b"
    assert "(3600 s); waited for b (frozen while waiting" in outcome.error["message"]


def test_a_site_whose_loop_blocks_while_it_waits_is_not_taken_for_a_deadlock():
    async def story(federation):
        await federation.committed(0)
        await asyncio.sleep(5)  # b has trained, and waits like the others
        freeze(federation, "b")
        federation.machines["b"].end._jobs[JOB].reporter.from_job_process(Blocked(True))

    workflow = Swarm(num_rounds=3, min_clients=2, progress_timeout=TIMEOUT)
    outcome = run_job(workflow, story=story, task_seconds=STEP | {"c": 10})
    assert (outcome.error, kinds(outcome)) == (None, [("site_lost", "b")])
    assert "progress_timeout (100 s): blocked while waiting" in outcome.events[0]["detail"]


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])
def test_a_site_whose_executor_hangs_is_left_out_at_progress_timeout_and_tried_with_a_new_process(workflow):
    async def story(federation):
        await federation.committed(0)
        federation.task_seconds["b"] = HANG
        await noticed(federation, "site_lost")
        federation.task_seconds["b"] = 1  # which does not end the step that hangs

    workflow = workflow(num_rounds=8, min_clients=2, progress_timeout=TIMEOUT)
    outcome = run_job(workflow, story=story, task_seconds=dict(SLOW))
    assert kinds(outcome) == [("site_lost", "b"), ("site_retried", "b")]
    assert outcome.events[0]["detail"] == "it made no progress within progress_timeout (100 s): training"
    assert list(dict.fromkeys(contributors(outcome)[:-1])) == ["abc", "ac"]
    assert contributors(outcome)[-1] == "abc"


def test_several_hung_sites_are_left_out_if_enough_are_left_and_else_only_they_are_named():
    async def story(federation):
        await federation.committed(0)
        federation.task_seconds |= {"b": HANG, "d": HANG}

    def run(min_clients):
        workflow = Swarm(num_rounds=3, min_clients=min_clients, progress_timeout=TIMEOUT)
        return run_job(workflow, sites=FIVE, story=story, task_seconds=dict(STEP))

    assert contributors(run(3))[-1] == "ace"
    assert run(4).error["message"].endswith("waited for b (training), d (training)")


@pytest.mark.parametrize("site", SITES)  # the site that commits, the second holder, and the next one to commit
def test_the_site_whose_disk_hangs_is_found_although_all_sites_wait(site):
    async def story(federation):
        await federation.until(lambda: federation.ledger.view)
        federation.disk_seconds[site] = HANG

    workflow = Cyclic(num_rounds=3, min_clients=2, progress_timeout=TIMEOUT)
    outcome = run_job(workflow, story=story, task_seconds=STEP, disk_seconds={"server": 0.01})
    assert (outcome.error, kinds(outcome)) == (None, [("site_lost", site)])


def test_a_disk_that_hangs_under_the_results_is_not_blamed_on_the_servers_workflow():
    async def story(federation):
        await federation.until(lambda: federation.ledger.final)
        federation.disk_seconds["a"] = HANG

    outcome = run_job(FedAvg(min_clients=2, progress_timeout=TIMEOUT), story=story, disk_seconds={"a": 1})
    assert (outcome.error, outcome.models["last"]["sites"]) == (None, ["b", "c"])


class WaitsForever(ccwf.ClientSideController):
    async def run(self):
        if self.site == "a":
            await self.receive("never", "b")


def test_a_deadlock_of_the_workflow_is_not_taken_for_a_sites_fault():
    class Deadlocked(ccwf.ServerSideController):
        client = WaitsForever

    outcome = run_job(Deadlocked(min_clients=2, progress_timeout=TIMEOUT))
    assert (outcome.status, outcome.events) == (ABNORMAL, [])


@pytest.fixture
def full(monkeypatch):
    """A set of (site, beginning of a file's name) that cannot be written. `sent` is the record of what left."""
    names = set()
    touch, open_record = Path.touch, SentRecord._open

    def refuse(path, name):
        if any(site in path.parts[-3:-1] and name.startswith(start) for site, start in names):
            raise OSError(errno.ENOSPC, "No space left on device")

    def touch_if_room(path, *arguments, **options):
        refuse(path, path.name.removeprefix("."))
        touch(path, *arguments, **options)

    def open_record_if_room(record, path):
        refuse(Path(path), "sent")
        return open_record(record, path)

    monkeypatch.setattr(Path, "touch", touch_if_room)
    monkeypatch.setattr(SentRecord, "_open", open_record_if_room)
    return names


@pytest.mark.parametrize(
    ("workflow", "file"),
    [(FedAvg, "state"), (Cyclic, "checkpoint"), (Swarm, "sent")],
)
def test_a_site_with_a_full_disk_is_absent_and_comes_back_once_it_has_room(full, workflow, file):
    async def story(federation):
        await federation.committed(0)
        full.add(("a", file))
        await noticed(federation, "site_retried")
        await federation.until(lambda: federation.ledger.restarts.get("a") == 2)  # it is still full
        full.clear()

    workflow = workflow(num_rounds=16, min_clients=2)
    outcome = run_job(workflow, train=with_momentum, story=story, task_seconds=SLOW, records=file == "sent")
    assert kinds(outcome) == [("site_lost", "a"), ("site_retried", "a")] * 2
    assert "No space left on device" in outcome.events[0]["detail"]
    assert "bc" in contributors(outcome)
    assert (contributors(outcome)[-1], outcome.models["last"]["sites"], outcome.warnings) == ("abc", list(SITES), [])


@pytest.mark.parametrize("file", ["last.safetensors", "last.json"])
def test_a_site_that_cannot_write_its_results_is_left_out_of_a_tolerant_job_and_named_in_a_strict_one(full, file):
    full.add(("b", file))
    assert run_job(Swarm(min_clients=2)).models["last"]["sites"] == ["a", "c"]
    error = run_job(Swarm()).error
    assert (error["site"], file in error["message"]) == ("b", True)


def test_a_damaged_state_leaves_its_site_out_of_a_tolerant_job_and_is_named():
    async def story(federation):
        await federation.committed(0)
        federation.crash("b")
        flip_a_bit(federation.directory / "b/recovery/state-v1-r0")
        federation.start("b")

    outcome = run_job(Swarm(num_rounds=2, min_clients=2), train=with_momentum, story=story, task_seconds=STEP)
    assert "state-v1-r0 is damaged" in outcome.rounds[1]["absent"]["b"]


@pytest.mark.parametrize(
    ("number", "is_the_disks"), [(errno.ENOSPC, True), (errno.ENOENT, False), (errno.EROFS, False)]
)
def test_a_full_disk_that_the_jobs_own_code_meets_is_a_fault_of_the_machine(number, is_the_disks):
    def train(weights, ctx):
        if ctx.site == "b":
            raise OSError(number, "on purpose")
        return add_rank(weights, ctx)

    outcome = run_job(Swarm(min_clients=2), train=train)
    assert contributors(outcome) == ["ac"] * is_the_disks


def test_a_suspended_site_is_tried_at_once_when_the_job_would_fail_without_it(full):
    async def story(federation):
        full.add(("a", "state"))
        await federation.committed(0)
        full.clear()
        full.add(("b", "state"))

    workflow = Swarm(num_rounds=3, min_clients=2, max_status_report_interval=1000)
    outcome = run_job(workflow, train=with_momentum, story=story, task_seconds=STEP)
    assert (outcome.error, contributors(outcome)[0], contributors(outcome)[-1]) == (None, "bc", "ac")


def test_the_only_result_site_is_tried_again_before_the_job_fails_for_want_of_it(full):
    async def make_room(federation):
        await noticed(federation, "site_lost")
        full.clear()

    def run(story):
        full.add(("b", "state"))
        return run_job(Swarm(min_clients=2, result_clients=["b"]), train=with_momentum, story=story, task_seconds=STEP)

    assert run(make_room).models["last"]["sites"] == ["b"]
    full.add(("b", "last"))
    assert run(None).error["message"] == "none of the result_clients is left: b"


def test_status_says_why_a_site_is_absent_until_it_is_back(full):
    def action(federation):
        return [e.action for e in federation.events if isinstance(e, SiteActive) and e.site == "b"][-1]

    async def story(federation):
        full.add(("b", "state"))
        await federation.committed(0)
        full.clear()
        assert re.match("absent: cannot write .*: No space left on device", action(federation))
        await noticed(federation, "site_retried")
        await asyncio.sleep(1)
        assert "absent" not in action(federation)

    workflow = Swarm(num_rounds=4, min_clients=2)
    assert run_job(workflow, train=with_momentum, story=story, task_seconds=SLOW).error is None


def test_a_fault_that_costs_a_long_step_is_followed_by_a_pause_as_long(full):
    async def story(federation):
        full.add(("b", "state"))
        await noticed(federation, "site_retried")
        assert now() >= 2 * 10 * INTERVAL

    seconds = {"a": INTERVAL, "b": 10 * INTERVAL, "c": INTERVAL}
    assert run_job(Swarm(num_rounds=13, min_clients=2), train=with_momentum, story=story, task_seconds=seconds).rounds


def test_too_many_full_disks_fail_a_tolerant_job_with_the_file(full):
    full |= {("a", "state"), ("b", "state")}
    error = run_job(Swarm(min_clients=2), train=with_momentum).error
    assert re.search(r"state-v\d+-r0: No space left.*, which leaves 1 of the 2 sites of min_clients", error["message"])


def test_the_next_workflow_begins_with_a_new_process_at_a_suspended_site(full):
    async def story(federation):
        full.add(("b", "state"))
        await noticed(federation, "site_lost")
        full.clear()

    outcome = run_job(
        Swarm(min_clients=2),
        CrossSiteEval(),
        train=with_momentum,
        evaluate=first_is_best,
        story=story,
        task_seconds=STEP,
    )
    assert (outcome.error, contributors(outcome)) == (None, ["ac"])


def test_the_next_workflow_begins_with_a_new_process_at_a_frozen_site():
    async def story(federation):
        await federation.committed(0)
        federation.machines["b"].end._jobs[JOB].reporter.from_job_process(Frozen(True))
        federation.task_seconds["b"] = HANG
        await noticed(federation, "site_lost")
        federation.task_seconds["b"] = 1

    outcome = run_job(Swarm(num_rounds=3, min_clients=2), Cyclic(), story=story, task_seconds=dict(STEP))
    assert (outcome.error, contributors(outcome)[-1]) == (None, "ac")


def test_a_tolerant_workflows_end_does_not_wait_for_a_site_that_it_never_had():
    async def story(federation):
        federation.crash("c")
        await federation.until(lambda: federation.ledger.outcome)
        assert now() < 10

    assert contributors(run_job(Swarm(min_clients=2), story=story)) == ["ab"]
