"""The deterministic simulation, and proof that its checks see the faults that they are there for."""

import os
import re
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from ccwf.runtime import aggregation
from ccwf.runtime import view_session as session
from ccwf.runtime.checkpoints import Checkpoints
from ccwf.runtime.task_state import TaskState
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.supervision.state_machine import Supervisor
from tests.end_to_end.harness import ROOT, started
from tests.support import chaos


def run_seeds(*ranges):
    """Each range in a process of its own, with another order of Python's sets."""
    with ExitStack() as stack:
        commands = []
        for number, seeds in enumerate(ranges):
            options = {"program": sys.executable, "cwd": ROOT, "env": os.environ | {"PYTHONHASHSEED": str(number)}}
            commands.append(stack.enter_context(started("-m", chaos.__name__, seeds.start, seeds.stop, **options)))
        outputs = ["".join(command.communicate()) for command in commands]
    assert [command.returncode for command in commands] == [0] * len(ranges), "\n".join(outputs)
    return outputs


@pytest.mark.timeout(400)
def test_200_seeds_keep_every_promise_with_faults_at_every_stage():
    stages = Counter()
    for count, stage in re.findall(r"(\d+) faults in (.*)", "".join(run_seeds(range(100), range(100, 200)))):
        stages[stage] += int(count)
    training = ["config", *(f"round {round}" for round in range(chaos.ROUNDS)), "end"]
    expected = [*(f"training {step}" for step in training), "evaluation config", "evaluation round 0", "evaluation end"]
    assert all(stages[stage] >= 3 for stage in expected), stages
    assert 0 < stages["stopping"] < stages.total() / 10


@pytest.mark.parametrize("first", [chaos.BITS_FROM, chaos.SECURE_FROM, chaos.UNREPEATABLE_FROM])
@pytest.mark.parametrize("seed", [1, 2])
def test_jobs_with_bits_and_secure_jobs_keep_every_promise(first, seed):
    chaos.simulate(first + seed)


def test_a_seed_gives_the_same_trace_every_time():
    first, second = run_seeds(range(3), range(3))
    assert first == second
    assert chaos.simulate(0)[0].trace == chaos.simulate(0)[0].trace != chaos.simulate(1)[0].trace


def keep_state_across_views(patch):
    at = TaskState.at

    def without_rollback(self, moment):
        self._now = self._now._replace(view=moment.view if self._now.view else 0)
        return at(self, moment)

    patch(TaskState, "at", without_rollback)


def prune_the_best_checkpoint(patch):
    def only_the_last(self):
        return tuple((ref.view, ref.round) for name, ref in self.results.items() if name == "last")

    patch(CommitLedger, "needed", only_the_last)


def count_commits_of_old_views(patch):
    on_commit = Supervisor._on_commit

    def in_any_view(self, site, commit):
        current, self._view = self._view, self._view or object()
        view, self._ledger.view = self._ledger.view, commit.view
        on_commit(self, site, commit)
        self._view, self._ledger.view = current if self._view else None, view

    patch(Supervisor, "_on_commit", in_any_view)


def commit_before_the_second_copy(patch):
    async def without_waiting(self, commit, digest):
        pass

    patch(Checkpoints, "_confirm_copy", without_waiting)


def count_an_update_twice(patch):
    average = aggregation.average
    patch(aggregation, "average", lambda terms, *rest: average([*terms, terms[0]], *rest))


def train_on_a_finished_update_again(patch):
    train = session.ViewSession.train

    async def on_top(self, model, round):
        done = self._tasks._updates._by_round.get(round)
        return await train(self, session.model_of(done.outcome.model) if done else model, round)

    patch(session.ViewSession, "train", on_top)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (keep_state_across_views, "differ from the fault-free"),
        (prune_the_best_checkpoint, "does not have the checkpoint"),
        (count_commits_of_old_views, "does not have the checkpoint|and again by"),
        (commit_before_the_second_copy, "does not have the checkpoint"),
        (count_an_update_twice, "an update counts twice"),
        (train_on_a_finished_update_again, "an update counts twice"),
    ],
)
def test_the_checks_find_a_planted_bug(monkeypatch, plant, complaint):
    def unharmed(*job):
        monkeypatch.undo()
        outcome = fault_free(*job)
        plant_it()
        return outcome

    def plant_it():
        monkeypatch.setattr(chaos, "fault_free", unharmed)
        plant(monkeypatch.setattr)

    fault_free = chaos.fault_free
    plant_it()
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(200):
            chaos.simulate(seed)


@pytest.mark.parametrize(
    "seed",
    [2529, 3327, 7616, 8556, 505],
    ids=[
        "an echo from before a restart",
        "a restart within the grace",
        "echoes out of order",
        "loss one way",
        "late echoes",
    ],
)
def test_rare_orders_of_events(seed):
    assert chaos.simulate(seed)[0].status == chaos.COMPLETED
