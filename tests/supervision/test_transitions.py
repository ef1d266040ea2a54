"""The tables of transitions and the invariants: no input breaks them, and the checks notice when a bug does."""

import random

import pytest

from ccwf.supervision import site_states, state_machine, transitions
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.supervision.inputs import Begin
from ccwf.supervision.lost_sites import SilenceWatch
from ccwf.supervision.phases import PHASE_TRANSITIONS
from ccwf.supervision.site_states import SITE_TRANSITIONS, SiteStates
from ccwf.supervision.state_machine import Supervisor
from tests.supervision.random_inputs import SITES, play, random_plan


def play_seeds(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        ledger = CommitLedger()
        supervisor = Supervisor(random_plan(rng), SITES, ledger)
        play(rng, supervisor.handle, supervisor.deadline, ledger)


def test_inputs_in_any_order_reach_every_state_and_make_no_illegal_move(monkeypatch):
    made = set()

    def recording(table, state, cause):
        made.add((state, cause))
        return transitions.next_state(table, state, cause)

    monkeypatch.setattr(state_machine, "next_state", recording)
    monkeypatch.setattr(site_states, "next_state", recording)
    play_seeds(range(100))
    assert made >= {(phase, milestone) for phase, moves in PHASE_TRANSITIONS.items() for milestone in moves}
    assert {state for state, _ in made} >= set(SITE_TRANSITIONS)


def test_a_move_that_the_table_lacks_is_an_internal_error(supervisor_errors):
    supervisor = Supervisor(random_plan(random.Random(0)), SITES, CommitLedger())
    supervisor.handle(Begin(), 0)
    with pytest.raises(transitions.IllegalTransition, match=r"BEGUN cannot happen in Phase\.CONFIGURING"):
        supervisor.handle(Begin(), 0)
    supervisor_errors.clear()


def count_nothing(sites, site, change):
    sites._states[site] = SITE_TRANSITIONS[sites._states[site]][change]


@pytest.mark.parametrize(
    ("owner", "method", "bug", "complaint"),
    [
        (Supervisor, "_end_view", lambda self: None, "goes on with a site that is not ready"),
        (Supervisor, "_begin_view", lambda self: None, "a view is due"),
        (Supervisor, "_configure", lambda self, site: None, "fall silent unnoticed"),
        (SilenceWatch, "forget", lambda self, site: None, "a lost site is still watched"),
        (SiteStates, "change", count_nothing, "the counts are not those of the states"),
    ],
)
def test_the_invariants_find_a_planted_bug(monkeypatch, supervisor_errors, owner, method, bug, complaint):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(AssertionError, match=complaint):
        play_seeds(range(100))
    supervisor_errors.clear()
