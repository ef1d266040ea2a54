"""What must hold of a `Supervisor` after each input, and a way to check that for every supervisor in this process."""

import math
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch
from weakref import WeakKeyDictionary

from ccwf.protocol.messages import View
from ccwf.supervision.attendance.setbacks import MAX_SETBACKS_IF_NEEDED
from ccwf.supervision.commands import Finish, Save, Send
from ccwf.supervision.phases import Phase
from ccwf.supervision.site_states import SiteState
from ccwf.supervision.state_machine import Supervisor
from ccwf.trust.credentials import SERVER


@contextmanager
def checked_supervisors():
    """Yields the list of the exceptions that supervisors and their checks raise.

    The list is needed since the driver turns an exception into a failed job, which a test may expect for another cause.
    """
    errors = []
    handle = Supervisor.handle
    last_commits = WeakKeyDictionary()  # for each supervisor: how many it has taken, and the view of the last

    def checked(supervisor, event, now):
        was_over = supervisor.phase is Phase.OVER
        try:
            commands = handle(supervisor, event, now)
            check_invariants(supervisor)
            check_views_are_bounded(supervisor, last_commits)
            check_commands(commands, finishes=supervisor.phase is Phase.OVER and not was_over)
        except Exception as error:
            error.add_note(f"after {type(event).__name__}, {supervisor.describe()}")
            errors.append(error)
            raise
        return commands

    with patch.object(Supervisor, "handle", checked):
        yield errors


def raise_first(errors):
    """Also empties the list."""
    found = errors[:1]
    errors.clear()
    if found:
        raise found[0]


def check_invariants(supervisor):
    check_sites(supervisor)
    check_waits(supervisor)
    if supervisor.phase in (Phase.RUNNING, Phase.CLOSING):
        check_view(supervisor)
    if supervisor._failure is not None:
        assert supervisor.phase in (Phase.ENDING, Phase.OVER), "a failed workflow goes on"
    if supervisor.phase is Phase.CLOSING:
        assert supervisor._ledger.final, "the results are written before the last commit"


def most_views_without_a_commit(supervisor):
    """Each setback of a site may end a view, as may its loss and its one try after that."""
    return (MAX_SETBACKS_IF_NEEDED + 4) * len(supervisor._job_sites)


def check_views_are_bounded(supervisor, last_commits):
    """Every view has a whole `progress_timeout`, so that is a bound only if their number is."""
    commits = len(supervisor._committers)
    if supervisor not in last_commits or last_commits[supervisor][0] != commits:
        last_commits[supervisor] = (commits, supervisor._ledger.view)
    views = supervisor._ledger.view - last_commits[supervisor][1]
    assert views <= most_views_without_a_commit(supervisor), "views follow each other without a commit"


def check_sites(supervisor):
    sites = supervisor._sites
    assert +sites.counts == Counter(sites._states.values()), "the counts are not those of the states"
    assert set(sites.in_state(SiteState.REJOINING)) <= set(sites.live), "a view waits for a site that was not live"
    assert {*sites.live, *sites.absent} == supervisor.plan.members, "a site is absent for no reason"
    if supervisor._failure is None:
        assert sites.num_left >= supervisor.plan.quorum, "the workflow goes on with too few sites"


def check_waits(supervisor):
    """Nothing is waited for that cannot come, and no wait is without an end."""
    sites = supervisor._sites
    requests = list(supervisor._requests)
    watched = supervisor._silence._due
    assert list(watched.values()) == sorted(watched.values()), "the watched sites are out of order"
    assert not any(map(sites.is_lost, watched)), "a lost site is still watched"
    assert all(supervisor._requests.deadline <= request.due for request in requests), "a task's timeout would be late"
    if supervisor.phase is Phase.OVER:
        return
    assert supervisor.deadline() < math.inf, "no timeout is left to end the workflow"
    ending = supervisor.phase is Phase.ENDING
    assert ending == (supervisor._end_by < math.inf), "the wait for the end's answers has no bound"
    paused = set(supervisor._attendance.setbacks._pause_ends)
    assert paused == set(supervisor._sites.in_state(SiteState.SUSPENDED)), "a suspended site would never be tried again"
    assert all((request.kind == "end") == ending for request in requests), "a task is open in the wrong phase"
    if not ending and supervisor._extra_config is not None:
        asked = {request.about for request in requests if request.kind in ("config", "vet")}
        for site in supervisor.plan.participants:
            if not sites.is_lost(site):
                assert site in watched, "a site could fall silent unnoticed"
                assert sites.is_ready(site) or site in asked, "a site is waited for that has no config task"


def check_view(supervisor):
    sites = supervisor._sites
    view = supervisor._view
    if view is None:
        awaits_result_site = supervisor._closing and set(sites.unready()) & set(supervisor.plan.result_sites)
        is_held_up = not sites.can_begin_view or supervisor._holders.deadline < math.inf or awaits_result_site
        assert is_held_up, "a view is due, and nothing holds it up"
        return
    assert view.number == supervisor._ledger.view, "the view is not the ledger's"
    assert view.closing == (supervisor.phase is Phase.CLOSING), "the view is of another phase"
    assert view.live == tuple(sites.live), "the view has other sites than the live ones"
    assert all(map(sites.is_ready, view.live)), "the view goes on with a site that is not ready"
    assert len(view.live) >= supervisor.plan.quorum, "the view has too few sites"
    assert supervisor._unfinished <= {*view.live, SERVER}, "the view waits for a site that it does not have"


def check_commands(commands, finishes):
    if any(isinstance(command, Send) and isinstance(command.message, View) for command in commands):
        assert Save() in commands, "a view is sent that is not stored"
    places = [place for place, command in enumerate(commands) if isinstance(command, Finish)]
    assert places == ([len(commands) - 1] if finishes else []), "Finish is not the workflow's one last command"
