"""From any state, and whatever the sites' machines then do, a workflow that makes no progress comes to an end."""

import math
import random

import pytest

import ccwf
from ccwf.protocol.messages import Answer, Died, End, Report
from ccwf.supervision.commands import Redeploy, Send
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.supervision.inputs import Arrived, Connectivity, Received, Tick
from ccwf.supervision.phases import Phase
from ccwf.supervision.state_machine import Supervisor
from tests.supervision.random_inputs import SITES, play, random_plan
from tests.support.invariants import most_views_without_a_commit

STEP = 40  # seconds between two faults, which is less than any timeout but those of the start and the end
FAULTS = ("restart", "kill", "disk", "hang", "silence", "freeze", "one-way link")


class TroubledSites:
    """Sites that answer and report, and never get any work done. The `victims` take turns at one fault."""

    def __init__(self, supervisor, ledger, now, fault, victims):
        self.supervisor = supervisor
        self.ledger = ledger
        self.now = now
        self.fault = fault
        self.victims = victims

    def give(self, event):
        for command in self.supervisor.handle(event, self.now):
            if isinstance(command, Redeploy):
                self.give(Arrived(command.site, again=True))
            elif isinstance(command, Send) and getattr(command.message, "task", 0):
                site = command.sites[0]
                if not (isinstance(command.message, End) and self.fault == "one-way link" and site in self.victims):
                    self.give(Received(site, Answer(command.message.task)))

    def report(self, site, error=None, **fields):
        self.give(Received(site, Report(0, self.ledger.view, ccwf.StatusReport(error=error), **fields)))

    def step(self, number):
        victim = self.victims[number // 4 % len(self.victims)]  # for long enough to be lost by its silence
        for site in SITES:
            if site != victim or self.fault != "silence":
                self.report(site, frozen=site == victim and self.fault == "freeze", working=site == victim)
        match self.fault:
            case "restart":
                self.give(Arrived(victim, again=True))
            case "kill":
                self.give(Received(victim, Died("killed", killed=True)))
            case "disk":
                self.report(victim, "full", unfit=True)
            case "one-way link":
                self.give(Connectivity(victim, True))
                self.give(Connectivity(victim, False))
        until = self.now + STEP
        while (due := self.supervisor.deadline()) <= until:
            self.now = max(self.now, due)
            self.give(Tick())
            assert self.supervisor.deadline() > self.now, "a deadline that has passed stays"
        self.now = until


def run_to_the_end(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        ledger = CommitLedger()
        plan = random_plan(rng, progress_timeout=200)
        supervisor = Supervisor(plan, SITES, ledger)
        now = play(rng, supervisor.handle, supervisor.deadline, ledger, steps=rng.randrange(40))
        sites = TroubledSites(supervisor, ledger, now, FAULTS[seed % len(FAULTS)], rng.sample(SITES, rng.randint(1, 3)))
        limit = now + most_views_without_a_commit(supervisor) * plan.progress_timeout
        for number in range(math.ceil((limit - now) / STEP)):
            if supervisor.phase is Phase.OVER:
                break
            sites.step(number)
        assert supervisor.phase is Phase.OVER, f"seed {seed} has no end: {supervisor.describe()[:300]}"


def test_a_workflow_without_progress_ends_under_any_lasting_fault():
    run_to_the_end(range(70))


def test_it_finds_restarts_that_are_not_counted(monkeypatch, supervisor_errors):
    monkeypatch.setattr(CommitLedger, "add_setback", lambda self, site: 0)
    with pytest.raises(AssertionError, match="views follow each other without a commit"):
        run_to_the_end(range(70))
    supervisor_errors.clear()
