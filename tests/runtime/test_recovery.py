"""Recovery in memory, on a fake clock. tests/deployment/test_recovery.py has the same with real daemons."""

import asyncio
import errno
import functools
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, Swarm
from ccwf.process.reporter import JobReporter
from ccwf.protocol import messages as protocol
from ccwf.tensors.packed import CHUNK
from ccwf.trust.sealing import Lane
from ccwf.workflow import value_codec as values
from tests.end_to_end.harness import run
from tests.support.federation import SITES, add_rank, run_job

COMPLETED, ABNORMAL = "FINISHED:COMPLETED", "FINISHED:ABNORMAL"
EXCEPTION = "FINISHED:EXECUTION_EXCEPTION"
FIVE = (*SITES, "d", "e")
STEP = dict.fromkeys(FIVE, 1)  # a task takes a second, so the commit of one round is early in the next
INTERVAL = 90


def large(ctx, size=20_000):
    return {"w": np.zeros(size, np.float32)}


def with_momentum(weights, ctx):
    ctx.state["momentum"] = ctx.state.get("momentum", np.zeros(3, np.float32)) / 2 + ctx.seed % 7
    return add_rank({"w": weights["w"] + ctx.state["momentum"]}, ctx)


def first_is_best(weights, ctx):
    return ccwf.Result(examples=1, metrics={"m": -ctx.round})


def counted(train=add_rank):
    def count(weights, ctx):
        count.calls[ctx.site, ctx.round] += 1
        return train(weights, ctx)

    count.calls = Counter()
    return count


def now():
    return asyncio.get_running_loop().time()


def kinds(outcome):
    return [(event["kind"], event["site"]) for event in outcome.events]


def contributors(outcome):
    return ["".join(entry["contributors"]) for entry in outcome.rounds]


def checkpoint_at(federation, site, kept):
    return federation.directory / site / "recovery" / f"checkpoint-v{kept.view}-r{kept.round}"


async def failure_of(federation):
    await federation.until(lambda: federation.over)
    return federation.events[-1].failure


def freeze(federation, site):
    """Its job process hears and says nothing, as when it is swapped out, while its daemon goes on reporting."""
    federation.network.tamper = lambda frame: [] if site in (frame.sender, frame.receiver) else [frame]


def thaw(federation):
    federation.network.tamper = lambda frame: [frame]


@pytest.mark.parametrize("min_clients", [0, 2])
@pytest.mark.parametrize("error", [ValueError("no data"), SystemExit(3)])
def test_code_that_raises_or_exits_fails_any_job_at_once(min_clients, error):
    def train(weights, ctx):
        if (ctx.site, ctx.round) == ("b", 1):
            raise error
        return add_rank(weights, ctx)

    outcome = run_job(Swarm(num_rounds=3, min_clients=min_clients), train=train)
    assert (outcome.status, outcome.error["site"], outcome.error["round"]) == (EXCEPTION, "b", 1)
    assert contributors(outcome) == ["abc"]
    assert outcome.trace[-1][0] < 2


def test_a_killed_job_process_fails_a_strict_job_at_once():
    async def story(federation):
        await federation.committed(0)
        federation.kill_process("b")
        killed, failure = now(), await failure_of(federation)
        assert now() - killed < 1
        assert (failure.status, failure.site) == (EXCEPTION, "b")
        assert "SIGKILL" in failure.message

    run_job(Swarm(num_rounds=3), story=story, task_seconds=STEP)


def test_a_tolerant_job_restarts_a_killed_process_three_times_and_then_goes_on_without_it():
    async def story(federation):
        await federation.committed(0)
        federation.task_seconds["b"] = 100
        for _ in range(4):
            await asyncio.sleep(5)
            federation.kill_process("b")

    outcome = run_job(Swarm(num_rounds=3, min_clients=2), story=story, task_seconds=dict(STEP))
    assert kinds(outcome) == [("process_killed", "b"), ("site_restarted", "b")] * 3 + [("site_lost", "b")]
    assert contributors(outcome)[-1] == "ac"
    assert "SIGKILL" in outcome.rounds[-1]["absent"]["b"]
    assert outcome.models["last"]["sites"] == ["a", "c"]


@pytest.mark.parametrize("min_clients", [0, 2])
@pytest.mark.parametrize("lost", ["daemon", "link"])
def test_a_lost_site_is_awaited_once_and_then_fails_a_strict_job_or_is_absent(min_clients, lost):
    async def story(federation):
        await federation.committed(0)
        (federation.crash if lost == "daemon" else federation.network.cut.add)("b")
        began = now()
        await failure_of(federation)
        assert INTERVAL - 1 < now() - began < INTERVAL + 10

    outcome = run_job(Swarm(num_rounds=5, min_clients=min_clients), story=story, task_seconds=STEP)
    if min_clients:
        assert (outcome.status, contributors(outcome)) == (COMPLETED, ["abc"] + ["ac"] * 4)
    else:
        assert (outcome.status, outcome.error["site"], contributors(outcome)) == (ABNORMAL, "b", ["abc"])


@pytest.mark.parametrize("kind", [Swarm, Cyclic])
def test_a_refused_update_fails_a_strict_job_and_is_absent_from_one_round_of_a_tolerant_one(kind):
    def train(weights, ctx):
        return add_rank({"w": weights["w"] + (np.nan if (ctx.site, ctx.round) == ("b", 1) else 0)}, ctx)

    strict, tolerant = (run_job(kind(num_rounds=3, min_clients=k), train=train) for k in (0, 2))
    assert (strict.status, strict.error["site"]) == (EXCEPTION, "b")
    assert "'w' holds NaN" in strict.error["message"]
    assert contributors(tolerant) == ["abc", "ac", "abc"]
    assert "NaN" in tolerant.rounds[1]["absent"]["b"]


@pytest.mark.parametrize("message", [protocol.Start, protocol.End])
def test_a_link_that_is_cut_just_as_the_start_or_the_end_is_acknowledged_is_awaited(monkeypatch, message):
    async def story(federation):
        def cut_once(agent, received):
            if isinstance(received, message) and agent._site == "a":
                monkeypatch.undo()
                federation.network.cut.add("a")
                asyncio.get_running_loop().call_later(60, federation.network.cut.clear)
            from_server(agent, received)

        from_server = JobReporter.from_server
        monkeypatch.setattr(JobReporter, "from_server", cut_once)

    outcome = run_job(Swarm(num_rounds=2), train=(train := counted()), story=story)
    assert (outcome.status, outcome.events, set(train.calls.values())) == (COMPLETED, [], {1})
    assert outcome.trace[-1][0] > 60


def test_time_during_which_the_server_is_down_counts_against_no_site():
    async def story(federation):
        await federation.committed(1)
        federation.crash("server")
        await asyncio.sleep(10 * INTERVAL)
        federation.start("server")

    outcome = run_job(Swarm(num_rounds=4), train=(train := counted()), story=story, task_seconds=STEP)
    assert (outcome.status, outcome.events, set(train.calls.values())) == (COMPLETED, [], {1})


@pytest.mark.parametrize("kind", [Swarm, Cyclic])
def test_the_state_rolls_back_and_only_the_update_that_was_lost_is_trained_again(kind):
    async def story(federation):
        await federation.committed(1)
        federation.task_seconds["c"] = 20
        await asyncio.sleep(10)
        federation.crash("b")
        federation.start("b")

    train, seconds = counted(with_momentum), {"a": 1, "b": 1, "c": 5}
    outcome = run_job(kind(num_rounds=5), train=train, story=story, task_seconds=seconds)
    assert outcome.models == run_job(kind(num_rounds=5), train=with_momentum).models
    assert [site for (site, _), times in train.calls.items() if times > 1] == ["b"]


def test_an_update_is_trained_again_when_its_input_has_changed():
    async def story(federation):
        await federation.committed(0)
        await asyncio.sleep(2.5)  # b has trained on what a gave it
        federation.crash("a", "c")
        federation.start("c")

    train = counted()
    outcome = run_job(Cyclic(num_rounds=2, min_clients=2), train=train, story=story, task_seconds=STEP)
    assert (contributors(outcome), train.calls["b", 1]) == (["abc", "bc"], 2)
    assert outcome.model()["w"][0] == 6 + 5


def test_torch_tensors_in_the_state_roll_back_though_they_were_changed_in_place():
    torch = pytest.importorskip("torch")

    def train(weights, ctx):
        steps = ctx.state.setdefault("optimizer", {0: torch.zeros(2, dtype=torch.bfloat16)})[0].add_(1)
        assert (steps.dtype, steps.tolist()) == (torch.bfloat16, [ctx.round + 1] * 2)
        return add_rank(weights, ctx)

    async def story(federation):
        await federation.committed(1)
        await asyncio.sleep(2)
        federation.crash("b")
        federation.start("b")

    outcome = run_job(Swarm(num_rounds=4), train=train, story=story, task_seconds={"a": 1, "b": 1, "c": 5})
    assert (outcome.error, kinds(outcome)) == (None, [("site_restarted", "b")])


def test_a_saved_torch_tensor_comes_back_as_one_in_a_process_that_has_not_imported_torch_yet(tmp_path):
    values.freeze({"steps": [pytest.importorskip("torch").ones(1)]}, "ctx.state").write(tmp_path / "state")
    code = (
        "import pathlib; from ccwf.tensors.snapshot_file import read_snapshot\n"
        "from ccwf.workflow.value_codec import thaw\n"
        "print(thaw(read_snapshot(pathlib.Path('state'))))"
    )
    assert run("-c", code, program=sys.executable, cwd=tmp_path).out == "{'steps': [tensor([1.])]}\n"


def test_the_files_for_recovery_do_not_grow_with_the_rounds():
    counts = []

    async def story(federation):
        for round in range(60):
            await federation.committed(round)
            counts.append(len(list(federation.directory.glob("*/recovery/*"))))
            if round % 20 == 10:
                federation.crash("b")
                federation.start("b")
        assert all(len(role._running) < 10 for role in federation.roles.values())

    workflows = Swarm(num_rounds=60, key_metric="m"), CrossSiteEval()
    outcome = run_job(*workflows, train=with_momentum, evaluate=first_is_best, story=story)
    assert (outcome.error, outcome.workflows[0]["best"]["round"]) == (None, 0)
    # Each site has up to four states and four models of its own; five checkpoints have two copies each.
    # After a restart, the two rounds that were not committed keep their files until the next commit.
    assert max(counts) <= 3 * (4 + 4) + 5 * 2 + 3 * (2 + 2)


@pytest.mark.parametrize("kind", [Swarm, Cyclic])
def test_training_goes_on_beside_a_slow_disk_but_never_more_than_one_round_ahead(kind):
    leads, federations = set(), []

    def train(weights, ctx):
        committed = federations[0].ledger.checkpoint
        leads.add(ctx.round - (committed.round + 1 if committed else 0))
        return add_rank(weights, ctx)

    async def story(federation):
        federations.append(federation)

    outcome = run_job(kind(num_rounds=6), train=train, story=story, disk_seconds=dict.fromkeys(SITES, 20))
    assert (outcome.error, max(leads)) == (None, 1)


@pytest.mark.parametrize(("kind", "holders"), [(Swarm, "ba"), (Cyclic, "ea")])
def test_the_second_copy_goes_to_the_site_that_it_costs_least(kind, holders):
    """In a swarm the next site has the next round to average. In a cycle it has fetched the model already."""

    async def story(federation):
        await federation.committed(1)
        assert "".join(federation.ledger.checkpoint.holders) == holders

    assert run_job(kind(num_rounds=3), sites=FIVE, story=story, task_seconds=STEP).error is None


def test_a_job_whose_holders_are_both_lost_waits_fails_naming_them_and_resumes_with_one():
    async def story(federation):
        await federation.committed(1)
        federation.crash(*federation.ledger.checkpoint.holders)
        began, failure = now(), await failure_of(federation)
        assert now() - began > 2 * INTERVAL - 1
        assert failure.status == ABNORMAL
        assert "round 1 is only at b and a" in failure.message
        federation.start("a")
        federation.resume()

    outcome = run_job(Swarm(num_rounds=4, min_clients=2), sites=FIVE, story=story, task_seconds=STEP)
    assert (outcome.error, contributors(outcome)) == (None, ["abcde"] * 2 + ["acde"] * 2)


def test_a_holder_that_returns_in_time_saves_the_job_even_while_another_site_restarts_slowly():
    async def story(federation):
        await federation.committed(1)
        federation.crash("b", "a")
        await asyncio.sleep(1.5 * INTERVAL)
        federation.load_seconds["d"] = INTERVAL
        federation.crash("d")
        federation.start("d")
        await asyncio.sleep(20)
        federation.start("a")

    outcome = run_job(Swarm(num_rounds=3, min_clients=2), sites=FIVE, story=story, task_seconds=STEP)
    assert (outcome.error, contributors(outcome)[2]) == (None, "acde")


def test_best_outlives_its_holders_when_they_are_lost_one_after_the_other():
    async def story(federation):
        for round, holder in [(2, "a"), (5, "e")]:
            await federation.committed(round)
            assert holder in federation.ledger.results["best"].holders
            federation.crash(holder)

    workflow = Swarm(num_rounds=8, min_clients=2, key_metric="m")
    outcome = run_job(workflow, sites=FIVE, model=large, evaluate=first_is_best, story=story, task_seconds=STEP)
    np.testing.assert_allclose(outcome.model("best")["w"], 55 / 15, rtol=1e-6)


def test_lost_holders_that_take_no_part_in_the_workflow_are_awaited_no_longer_than_others():
    async def story(federation):
        await federation.until(lambda: federation.ledger.workflow == 1)
        federation.crash("a", "b")
        assert "is only at a and b" in (await failure_of(federation)).message
        assert now() < INTERVAL + 10

    workflows = Swarm(participating_clients=["a", "b"]), Cyclic(participating_clients=["c", "d"])
    run_job(*workflows, sites=FIVE, story=story)


def test_a_site_that_configures_late_joins_and_the_start_goes_to_one_that_is_ready():
    built = []

    def model(ctx):
        built.append(ctx.site)
        return large(ctx)

    outcome = run_job(Swarm(num_rounds=12, min_clients=2), model=model, load_seconds={"a": 12}, task_seconds=STEP)
    assert (built, outcome.rounds[0]["absent"]) == (["b"], {"a": "it was not configured in time"})
    assert list(dict.fromkeys(contributors(outcome))) == ["bc", "abc"]
    assert outcome.models["last"]["sites"] == list(SITES)


def test_a_site_that_wakes_with_an_update_of_a_closed_round_enters_at_the_next():
    def train(weights, ctx):
        weights["w"][ctx.round * 3 + SITES.index(ctx.site)] += 1
        return ccwf.Result(weights=weights, examples=1)

    async def story(federation):
        await federation.committed(1)
        federation.network.cut.add("b")
        await federation.committed(3)
        federation.network.cut.clear()

    outcome = run_job(Swarm(num_rounds=10, min_clients=2), model=large, train=train, story=story, task_seconds=STEP)
    assert kinds(outcome) == [("site_lost", "b"), ("site_returned", "b")]
    assert contributors(outcome)[2:5] + contributors(outcome)[-1:] == ["ac", "ac", "ac", "abc"]
    shares = [(site in names) / len(names) for names in contributors(outcome) for site in SITES]
    np.testing.assert_allclose(outcome.model()["w"][:30], shares, rtol=1e-6)


@pytest.mark.parametrize("abort", [False, True])
def test_a_transfer_that_is_slower_than_every_timeout_completes_and_delays_no_abort(abort):
    async def story(federation):
        network, free_at = federation.network, Counter()

        def crawl(frame):
            if frame.lane == Lane.MESSAGES:
                return [frame]
            free_at[frame[:3]] = max(free_at[frame[:3]], now()) + 1e-6 + 3 * len(frame.body) / CHUNK
            asyncio.get_running_loop().call_at(free_at[frame[:3]], network.deliver, frame)
            return []

        network.tamper = crawl
        if abort:
            await asyncio.sleep(20)
            federation.machines["server"].end.abort("enough")
            assert (await failure_of(federation)).status == "FINISHED:ABORTED"
            assert now() < 21

    workflow = Swarm(progress_timeout=5, max_status_report_interval=10, shards=1)
    outcome = run_job(workflow, model=functools.partial(large, size=CHUNK // 2), story=story)
    assert abort or (outcome.error is None and outcome.rounds[0]["seconds"] > 3 * 6)


@pytest.mark.parametrize("file", ["checkpoint-v1-r0", "checkpoint-v1-r2", "state-v1-r2"])  # a copy, and an original
def test_a_full_disk_is_a_clear_error_and_the_job_can_be_resumed(monkeypatch, file):
    def full(path, *arguments, open=Path.open, **options):
        if path.parts[-3] == "c" and path.name.startswith(f".{file}."):
            raise OSError(errno.ENOSPC, "No space left on device")
        return open(path, *arguments, **options)

    async def story(federation):
        monkeypatch.setattr(Path, "open", full)
        failure = await failure_of(federation)
        assert failure.site == "c"
        assert f"{file}: No space left on device" in failure.message
        monkeypatch.undo()
        federation.resume()

    outcome = run_job(Swarm(num_rounds=4), train=with_momentum, story=story)
    assert outcome.error is None
    assert outcome.models == run_job(Swarm(num_rounds=4), train=with_momentum).models


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


DAMAGE = {"flipped": flip_a_bit, "short": lambda path: path.write_bytes(path.read_bytes()[:-1]), "gone": Path.unlink}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("damaged", ["a", "c", "ac"])
def test_a_damaged_checkpoint_is_never_used(damage, damaged):
    async def story(federation):
        await federation.committed(0)
        federation.crash(*SITES)
        for site in damaged:
            DAMAGE[damage](checkpoint_at(federation, site, federation.ledger.checkpoint))
        federation.start(*SITES)

    outcome = run_job(Swarm(num_rounds=2), model=large, story=story, task_seconds=STEP)
    if damaged == "ac":
        assert "no whole checkpoint of round 0 is left" in outcome.error["message"]
        assert not any(outcome.files.values())
    else:
        np.testing.assert_allclose(outcome.model()["w"], 2 * 14 / 6, rtol=1e-6)


def test_a_damaged_state_is_a_clear_error():
    async def story(federation):
        await federation.committed(0)
        federation.crash("b")
        flip_a_bit(federation.directory / "b/recovery/state-v1-r0")
        federation.start("b")

    error = run_job(Swarm(num_rounds=2), train=with_momentum, story=story, task_seconds=STEP).error
    assert error["site"] == "b"
    assert "ctx.state cannot be restored" in error["message"]


@pytest.mark.parametrize("straggler", SITES)  # over three rounds, each is the aggregator once, and next to it once
@pytest.mark.parametrize(
    "limit", [{"min_responses_required": 2, "wait_time_after_min_resps_received": 5}, {"learn_task_timeout": 6}]
)
def test_rounds_close_without_a_straggler_and_say_so(straggler, limit):
    workflow, others = Swarm(num_rounds=3, key_metric="m", **limit), "abc".replace(straggler, "")

    async def story(federation):
        await federation.until(lambda: federation.ledger.view)
        await asyncio.sleep(0.2)  # the first model is being built
        federation.task_seconds[straggler] = 1000

    outcome = run_job(workflow, model=large, evaluate=first_is_best, story=story, task_seconds=dict(STEP))
    assert (outcome.error, contributors(outcome)) == (None, [others] * 3)
    for entry in outcome.rounds:
        assert entry["absent"] == {straggler: "its update had not come when the round closed"}
        assert (list(entry["scores"]), entry["seconds"] < 10) == (list(others), True)
    ranks = np.array([SITES.index(site) + 1 for site in others])
    np.testing.assert_allclose(outcome.files[straggler]["last"]["w"], 3 * ranks @ ranks / ranks.sum(), rtol=1e-6)


def test_an_update_within_the_grace_counts():
    workflow = Swarm(num_rounds=2, min_responses_required=2, wait_time_after_min_resps_received=30)
    outcome = run_job(workflow, task_seconds={"c": 20})
    assert contributors(outcome) == ["abc"] * 2
    assert outcome.rounds[1]["seconds"] < 21


def test_too_few_updates_within_learn_task_timeout_fail_the_job_naming_the_late():
    outcome = run_job(Swarm(min_responses_required=2, learn_task_timeout=5), task_seconds={"b": 99, "c": 99})
    assert "learn_task_timeout; none from b, c" in outcome.error["message"]


def test_a_stragglers_late_update_is_ignored_and_it_contributes_again_once_it_is_quick():
    async def story(federation):
        await federation.committed(0)
        federation.task_seconds["c"] = 1

    workflow = Swarm(num_rounds=5, learn_task_timeout=5)
    outcome = run_job(workflow, model=large, story=story, task_seconds=STEP | {"c": 12})
    assert contributors(outcome) == ["ab", "ab", "abc", "abc", "abc"]
    np.testing.assert_allclose(outcome.model()["w"], 2 * 5 / 3 + 3 * 14 / 6, rtol=1e-6)


@pytest.mark.parametrize("trainers", [None, ["a", "c"]])
def test_a_frozen_site_is_no_second_holder_pins_no_models_and_catches_up_when_it_wakes(trainers):
    async def story(federation):
        await federation.committed(0)
        freeze(federation, "b")
        for round in range(3, 20):
            await federation.committed(round)
            assert "b" not in federation.ledger.checkpoint.holders
        for site in "ac":
            assert len(federation.roles[site]._peers._transfers._offered) <= 3
        thaw(federation)

    workflow = Swarm(num_rounds=25, aggr_clients=["a", "c"], train_clients=trainers, learn_task_timeout=3)
    outcome = run_job(workflow, model=large, evaluate=first_is_best, story=story, task_seconds=STEP)
    assert (outcome.error, outcome.events) == (None, [])
    assert [list(outcome.rounds[round]["scores"]) for round in (10, 24)] == [["a", "c"], ["a", "b", "c"]]
    assert contributors(outcome)[-1] == "".join(trainers or SITES)
