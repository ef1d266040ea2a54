"""The supervisor's decisions, with time as a number."""

import math

import pytest

import ccwf
from ccwf.protocol.events import RoundFinished, Status
from ccwf.protocol.messages import FINISHED, Answer, Commit, Configure, Died, End, Hook, Recorded, Report, Start, View
from ccwf.protocol.plan import Workflow, make_plan
from ccwf.supervision.commands import Finish, Ignore, Note, Redeploy, Save, Send
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.supervision.inputs import AbortRequested, Arrived, Begin, Connectivity, Received, Tick
from ccwf.supervision.state_machine import GRACE, Supervisor

SITES = ("a", "b", "c")


class Hooked(ccwf.ServerSideController):
    def process_config_reply(self, site, reply): ...
    def client_started(self, site): ...
    def is_sub_flow_done(self, reports): ...


class Flow:
    """Plays the sites. `wait` lets time pass, with unchanged reports from those who are `alive`."""

    def __init__(self, kind=ccwf.ServerSideController, sites=SITES, **arguments):
        self.ledger = CommitLedger()
        self.now = 0.0
        self.commands = []
        self.reports = {}
        plan = make_plan(0, Workflow("wf", "wf", kind(**{"num_rounds": 5} | arguments)), sites, 0)
        self.supervisor = Supervisor(plan, sites, self.ledger)
        self.handle(Begin())

    def handle(self, event):
        commands = self.supervisor.handle(event, self.now)
        self.commands += commands
        return commands

    def sent(self, kind):
        sends = [c for c in self.commands if isinstance(c, Send) and isinstance(c.message, kind)]
        return {site: send.message for send in sends for site in send.sites}

    def answer(self, kind, *sites, **fields):
        for site in sites:
            self.handle(Received(site, Answer(self.sent(kind)[site].task, **fields)))
        return self

    def report(self, *sites, working=True, files=None, **status):
        for site in sites:
            self.reports[site] = Report(0, self.ledger.view, ccwf.StatusReport(**status), working, None, files or {})
            self.handle(Received(site, self.reports[site]))
        return self

    def commit(self, site, round, final=False, best=None):
        commit = Commit(self.ledger.view, round, True, final, ccwf.Round(best=best), second="b" if site == "a" else "a")
        return self.handle(Received(site, commit))

    def wait(self, seconds, alive=SITES):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + 5, max(self.supervisor.deadline(), self.now))
            for site in alive:
                if site in self.reports:
                    self.handle(Received(site, self.reports[site]))
            if self.supervisor.deadline() <= self.now:
                self.handle(Tick())
                assert self.supervisor.deadline() > self.now
        return self

    def configured(self):
        return self.answer(Configure, "server", *self.supervisor.plan.participants)

    def running(self):
        return self.configured().answer(Start, "a").report(*self.supervisor.plan.participants, action="training")

    def ending(self):
        self.running().commit("a", 0, final=True)
        return self.report(*SITES, all_done=True, files={"last": "digest"})

    @property
    def outcome(self):
        return [command.failure for command in self.commands if isinstance(command, Finish)]

    def failure(self):
        """Also checks that every participant was told to end."""
        assert set(self.sent(End)) == {*self.supervisor.plan.participants, "server"}
        [failure] = self.answer(End, *self.sent(End)).outcome
        return failure


def test_the_config_task_goes_to_the_participants_with_what_prepare_config_returned():
    flow = Flow(task_name_prefix="x", participating_clients=["b", "c"], private_p2p=False)
    assert list(flow.sent(Configure)) == ["server"]
    configs = flow.answer(Configure, "server", data=b"extra").sent(Configure)
    assert list(configs) == ["server", "b", "c"]
    config = configs["b"]
    plan = config.plan
    assert (config.name, config.extra) == ("x_config", b"extra")
    assert (plan.participants, plan.starter, plan.num_rounds, plan.private) == (("b", "c"), "b", 5, False)


def test_the_start_task_waits_for_every_reply_and_the_sub_flow_for_the_start():
    flow = Flow(starting_client="b").answer(Configure, "server", "a", "b").report(*SITES).wait(299)
    assert not flow.sent(Start)
    flow.answer(Configure, "c")
    assert {site: task.name for site, task in flow.sent(Start).items()} == {"b": "wf_start"}
    assert flow.answer(Start, "b").sent(Start)["server"].name == "sub_flow"


def test_with_the_empty_policy_there_is_no_start_task():
    flow = Flow(starting_client_policy="EMPTY").configured()
    assert list(flow.sent(Start)) == ["server"]
    assert set(flow.sent(View)) == {*SITES, "server"}


def test_the_config_timeout_names_those_who_did_not_reply():
    flow = Flow().answer(Configure, "server", "b").report(*SITES).report("c", action="waiting for room")
    failure = flow.wait(300).failure()
    assert failure.status == Status.FAILED_TO_RUN
    assert failure.message == "not configured within configure_task_timeout (300 s): a, c (waiting for room)"


@pytest.mark.parametrize("min_clients", [0, 2])
def test_a_site_that_cannot_be_configured_fails_the_job_and_the_others_are_ended(min_clients):
    flow = Flow(min_clients=min_clients).answer(Configure, "server", "a").answer(Configure, "b", error="no GPU")
    failure = flow.failure()
    assert (failure.status, failure.site, failure.message) == (Status.FAILED_TO_RUN, "b", "no GPU")


def test_a_tolerant_job_starts_after_a_short_grace_at_a_site_that_is_configured():
    flow = Flow(min_clients=2).answer(Configure, "server", "b").report(*SITES).wait(100).answer(Configure, "c")
    assert not flow.wait(GRACE - 0.1).sent(View)
    assert flow.wait(0.2).sent(View)["b"].live == ("b", "c")
    assert list(flow.sent(Start)) == ["b"]


def test_a_restart_within_the_grace_leaves_the_whole_config_timeout():
    flow = Flow(min_clients=2).answer(Configure, "server", "a", "b").report(*SITES)
    flow.handle(Arrived("b", again=True))
    assert not flow.wait(60).sent(End)
    assert flow.answer(Configure, "b").sent(View)["a"].live == ("a", "b")


def test_a_late_site_joins_a_tolerant_job_at_the_next_round():
    flow = Flow(min_clients=2).answer(Configure, "server", "a", "b").wait(GRACE).answer(Start, "a")
    assert flow.answer(Configure, "c").sent(View)["c"].live == ("a", "b")
    [finished] = [command for command in flow.commit("a", 0) if isinstance(command, RoundFinished)]
    assert finished.record.absent == {"c": "it was not configured in time"}
    assert (flow.sent(View)["c"].live, flow.sent(View)["c"].checkpoint.round) == (SITES, 0)


def vetted(flow, **verdicts):
    flow.answer(Configure, "server")
    for site in SITES:
        flow.answer(Configure, site).answer(Hook, "server", accepted=verdicts.get(site, True))
    return flow


def test_a_rejected_config_reply_fails_a_strict_job_and_leaves_the_site_out_of_a_tolerant_one():
    failure = vetted(Flow(Hooked), c=False).failure()
    assert (failure.status, failure.site) == (Status.FAILED_TO_RUN, "c")
    assert vetted(Flow(Hooked, min_clients=2), c=False).sent(View)["a"].live == ("a", "b")


def test_client_started_can_reject_even_when_the_sites_have_finished_already():
    flow = vetted(Flow(Hooked)).answer(Start, "a")
    flow.commit("a", 0, final=True)
    assert "client_started rejected" in flow.answer(Hook, "server", accepted=False).failure().message


def test_the_start_timeout_covers_the_acknowledgement_only():
    assert not Flow().running().wait(3000).sent(End)
    flow = Flow().configured().wait(9.9)
    assert not flow.sent(End)
    assert "start_task_timeout (10 s)" in flow.wait(0.2).failure().message


def test_the_start_timeout_runs_only_while_the_site_is_connected():
    flow = Flow().configured().wait(4)
    flow.handle(Connectivity("a", False))
    flow.wait(60).handle(Connectivity("a", True))
    assert not flow.wait(9.9).sent(End)
    assert flow.wait(0.2).failure().site == "a"


def test_a_silent_site_is_lost_after_the_report_interval():
    flow = Flow().running().wait(89.9, alive="ac")
    assert not flow.sent(End)
    failure = flow.wait(0.2, alive="ac").failure()
    assert (failure.status, failure.site, failure.round) == (Status.ABNORMAL, "b", 0)


def test_repeated_reports_are_no_progress_and_the_failure_names_who_was_waited_for():
    flow = Flow().running().report("a", action="waiting for b", working=False).wait(3599)
    assert not flow.sent(End)
    assert flow.wait(2).failure().message.endswith("progress_timeout (3600 s); waited for b (training), c (training)")


def test_a_changed_report_from_any_site_is_progress():
    flow = Flow(progress_timeout=20).running()
    for progress in range(1, 10):
        flow.wait(19).report("c", action="training", progress=progress)
    assert not flow.sent(End)


@pytest.mark.parametrize("min_clients", [0, 2])
def test_an_error_fails_the_job_at_once_and_the_first_one_counts(min_clients):
    flow = Flow(min_clients=min_clients).running().report("b", error="ValueError", last_round=3)
    failure = flow.report("c", error="a consequence").failure()
    assert (failure.status, failure.site, failure.round) == (Status.EXECUTION_EXCEPTION, "b", 3)


def test_a_killed_job_process_fails_a_strict_job_at_once():
    flow = Flow().running()
    flow.handle(Received("b", Died("killed by SIGKILL", 2, killed=True)))
    assert (flow.failure().site, flow.outcome[0].round) == ("b", 2)


def test_a_tolerant_job_notes_the_round_in_which_the_process_was_killed():
    commands = Flow(min_clients=2).running().handle(Received("b", Died("killed by SIGKILL", 1, killed=True)))
    assert [(note.kind, note.round) for note in commands if isinstance(note, Note)] == [("process_killed", 1)]


def test_a_tolerant_job_goes_on_while_min_clients_are_left():
    flow = Flow(min_clients=2).running().wait(91, alive="ac")
    assert flow.sent(View)["a"].live == ("a", "c")
    assert "leaves 1 of the 2" in flow.answer(Start, "a").wait(91, alive="a").failure().message


def test_the_workflow_ends_only_when_every_result_site_has_its_files():
    flow = Flow().running()
    flow.commit("a", 0, final=True)
    assert not flow.report("a", "b", all_done=True, files={"last": "digest"}).sent(End)
    assert flow.report("c", all_done=True, files={"last": "digest"}).failure() is None
    assert flow.ledger.files["last"].sites == SITES


def test_with_no_final_commit_it_closes_when_the_sites_and_the_sub_flow_have_finished():
    flow = Flow().running().report(*SITES, action=FINISHED)
    assert not flow.sent(View)["a"].closing
    assert flow.report("server", action=FINISHED).sent(View)["a"].closing


@pytest.mark.parametrize("stage", ["configured", "running", "ending", None])
def test_an_abort_ends_every_participant_at_any_stage(stage):
    flow = getattr(Flow(), stage)() if stage else Flow()
    flow.handle(AbortRequested("by ada"))
    assert flow.failure().status == Status.ABORTED


def test_an_owners_word_aborts_a_strict_job_and_only_takes_the_site_from_a_tolerant_one():
    rejection = Received("b", Died("its owner rejected the job", refused=True, by_owner=True))
    strict = Flow().running()
    strict.handle(rejection)
    assert (strict.failure().status, strict.failure().site) == (Status.ABORTED, "b")
    commands = Flow(min_clients=2).handle(rejection)  # before the job has begun, when a policy's refusal would end it
    assert [command.kind for command in commands if isinstance(command, Note)] == ["site_lost"]


def test_refusing_the_end_fails_the_job():
    assert "refused to end" in Flow().ending().answer(End, "b", error="busy").failure().message


def test_a_connected_site_that_does_not_answer_the_end_fails_the_job():
    [failure] = Flow().ending().answer(End, "server", "a", "c").wait(2).outcome
    assert failure.site == "b"
    assert "end_workflow_timeout (2 s)" in failure.message


def test_the_end_waits_for_a_site_that_is_away_and_does_not_fail_if_it_stays_away():
    for returns in (True, False):
        flow = Flow().ending().answer(End, "server", "a", "c")
        flow.handle(Connectivity("b", False))
        assert not flow.wait(60, alive="ac").outcome
        if returns:
            flow.handle(Connectivity("b", True))
            flow.wait(1).answer(End, "b")
        assert flow.wait(31, alive="ac").outcome == [None]


def test_the_end_does_not_wait_for_ever_for_a_site_that_reports_and_never_gets_its_task():
    flow = Flow().ending().answer(End, "server", "a", "c")
    for _ in range(10):
        flow.handle(Connectivity("b", True))
        flow.handle(Connectivity("b", False))
        flow.wait(10)
    assert flow.outcome == [None]


def test_a_tolerant_job_goes_on_without_a_site_that_does_not_acknowledge_the_start_or_the_end():
    assert Flow(min_clients=2).configured().wait(10.1).sent(View)["b"].live == ("b", "c")
    assert Flow(min_clients=2).ending().answer(End, "server", "a", "c").wait(2).outcome == [None]


def test_a_suspended_site_is_tried_at_most_once_between_two_commits():
    def tries():
        return sum(isinstance(command, Redeploy) for command in flow.commands)

    flow = Flow(min_clients=2).running()
    for _ in range(2):
        flow.handle(Received("b", Died("no room", unfit=True)))
        flow.answer(Start, "a").wait(1000, alive="ac" if tries() else SITES)
    assert tries() == 1
    flow.commit("a", 0)
    flow.wait(1, alive="ac")
    assert tries() == 2


def test_a_failed_job_does_not_wait_for_a_site_that_is_away():
    flow = Flow().running()
    flow.handle(Connectivity("b", False))
    assert flow.report("a", error="boom").answer(End, "server", "a", "c").outcome


def test_a_site_that_no_longer_counts_cannot_fail_the_end():
    flow = Flow(min_clients=2).running().wait(91, alive="ac").answer(Start, "a")
    flow.commit("a", 0, final=True)
    flow.report("a", "c", all_done=True).answer(End, "b", error="no")
    assert flow.failure() is None


def test_unknown_replies_strangers_and_other_workflows_are_logged_and_ignored():
    flow = Flow(participating_clients=["a", "b"]).configured()
    broken = ccwf.StatusReport(error="boom")
    for site, message in [
        ("a", Answer(999, "boom")),
        ("b", Answer(flow.sent(Start)["a"].task, "not mine to answer")),
        ("c", Report(0, 1, broken)),
        ("a", Report(7, 1, broken)),
    ]:
        assert [type(command) for command in flow.handle(Received(site, message))] == [Ignore]


def test_a_commit_is_saved_and_its_holders_keep_only_what_is_needed():
    flow = Flow().running()
    assert Save() in flow.commit("a", 0, best="m")
    flow.commit("b", 1)
    flow.commit("c", 2)
    assert flow.sent(Recorded)["b"] == Recorded(1, 2, ((1, 2), (1, 0)))


def test_committing_a_round_twice_fails():
    flow = Flow().running()
    flow.commit("a", 0)
    flow.commit("b", 0)
    assert "committed by a and again by b" in flow.failure().message


def test_a_finished_workflow_needs_no_more_ticks():
    flow = Flow().ending()
    assert (flow.failure(), flow.supervisor.deadline()) == (None, math.inf)


def test_a_checkpoint_whose_holders_have_refused_the_job_fails_it_with_their_reason():
    flow = Flow(sites=(*SITES, "d"), min_clients=2).running()
    flow.commit("a", 0)
    for site in ("a", "b"):
        flow.handle(Received(site, Died("its files were removed after keep_days.", refused=True)))
    [failure] = flow.wait(600, alive=("c", "d")).answer(End, *flow.sent(End)).outcome
    assert failure.message.endswith("which are lost. At a, b: its files were removed after keep_days")
