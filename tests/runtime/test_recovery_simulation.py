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
from ccwf.runtime.sums import outbox, summer
from ccwf.runtime.task_state import TaskState
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.supervision.progress import ProgressWatch
from ccwf.supervision.site_states import SiteStates
from ccwf.supervision.state_machine import Supervisor
from ccwf.supervision.waiting.waiter import SiteWaiter
from tests.end_to_end.harness import ROOT, started
from tests.support import chaos
from tests.support.chaos.faults import LASTING, SHORT
from tests.support.chaos.job import KINDS, Job
from tests.support.chaos.simulation import simulate
from tests.support.chaos.story import STAGES, Fault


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
def test_120_seeds_keep_every_promise_with_every_kind_of_fault_and_faults_at_every_stage():
    counts = Counter()
    for count, line in re.findall(r"^ *(\d+) (.*)", "".join(run_seeds(range(60), range(60, 120))), re.MULTILINE):
        counts[line] += int(count)
    expected = [f"faults in {stage}" for stage in STAGES]
    expected += [f"faults of the kind {kind}" for kind in SHORT | LASTING]
    expected += [f"jobs that are {kind}" for kind in KINDS.values()]
    assert [line for line in expected if not counts[line]] == []


def test_a_seed_gives_the_same_trace_every_time():
    first, second = run_seeds(range(4), range(4))
    assert first.splitlines()[:-1] == second.splitlines()[:-1]  # the last has the processor time
    assert simulate(0).trace == simulate(0).trace != simulate(4).trace


def test_no_daemon_uses_wait_for_which_drops_a_cancellation_that_comes_with_the_result_in_python_3_11():
    """A daemon that is told to stop at such a moment never does."""
    assert [path.name for path in (ROOT / "ccwf").rglob("*.py") if "asyncio.wait_for(" in path.read_text()] == []


CRASH = [Fault("crash", "training round 0", at_commit=True), Fault("crash", "training round 1")]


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


def give_no_reason_for_a_delay(patch):
    patch(Supervisor, "delayed_by", lambda self, now: {})


def wait_for_a_hung_step_for_ever(patch):
    init = ProgressWatch.__init__
    patch(ProgressWatch, "__init__", lambda self, timeout: init(self, 1000 * timeout))


def miss_the_return_of_the_sites(patch):
    patch(SiteWaiter, "answered", lambda self, site: None)


def fail_a_tolerant_job_for_one_site(patch):
    patch(SiteStates, "can_spare", lambda self, sites: False)


def forget_a_stop(patch):
    patch(Checkpoints, "stopping", property(lambda self: False, lambda self, value: None), raising=False)


def in_first_round(kind):
    return [Fault(kind, "training round 0")]


@pytest.mark.parametrize(
    ("plant", "faults", "complaint"),
    [
        (keep_state_across_views, CRASH, "differ from the fault-free"),
        (prune_the_best_checkpoint, CRASH, "does not have the checkpoint"),
        (count_commits_of_old_views, CRASH, "does not have the checkpoint|and again by"),
        (commit_before_the_second_copy, CRASH, "does not have the checkpoint"),
        (count_an_update_twice, CRASH, "an update counts twice"),
        (train_on_a_finished_update_again, CRASH, "an update counts twice"),
        (give_no_reason_for_a_delay, in_first_round("hung_step"), "gives no reason"),
        (wait_for_a_hung_step_for_ever, in_first_round("hung_step"), "wait has no end"),
        (miss_the_return_of_the_sites, in_first_round("server_uplink"), "does not go on after its faults"),
        (fail_a_tolerant_job_for_one_site, in_first_round("hung_step"), "the job failed.*progress_timeout"),
        (forget_a_stop, in_first_round("stop_job"), "went on after stop_job"),
    ],
)
def test_the_checks_find_a_planted_bug(monkeypatch, plant, faults, complaint):
    def unharmed(job):
        monkeypatch.undo()
        outcome = fault_free(job)
        plant_it()
        return outcome

    def plant_it():
        monkeypatch.setattr(Job, "fault_free", unharmed)
        plant(monkeypatch.setattr)

    fault_free = Job.fault_free
    plant_it()
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(200):
            simulate(seed, planned=faults)


def draw_new_noise_for_a_repeat(patch):
    for module in (summer, outbox):
        patch(module, "is_released", lambda slot, latest: False)


def pay_only_in_memory(patch):
    add = outbox.SumJournal.add

    def without_payments(self, *entries):
        return self._take(entries[0]) if isinstance(entries[0], outbox.PaymentEntry) else add(self, *entries)

    patch(outbox.SumJournal, "add", without_payments)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [(draw_new_noise_for_a_repeat, "a released value has changed"), (pay_only_in_memory, "unpaid")],
)
def test_the_checks_of_a_private_job_find_a_planted_bug(monkeypatch, plant, complaint):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(4, 400, 10):
            simulate(seed, planned=CRASH)
