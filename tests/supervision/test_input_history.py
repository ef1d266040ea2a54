"""What the server's log says of a job that is stuck, or that a timeout or an internal error has failed."""

import asyncio
import logging

import ccwf
from ccwf.controllers import Swarm
from ccwf.protocol.messages import Answer, Commit, Died, Report
from ccwf.supervision.input_history import MAX_INPUTS, InputHistory
from ccwf.supervision.inputs import Arrived, Fault, Received, Tick
from ccwf.supervision.phases import Phase
from ccwf.supervision.state_machine import Supervisor
from tests.support.federation import run_job
from tests.support.network import JOB


def lines_of(*events):
    history = InputHistory()
    for now, event in enumerate(events):
        history.add(event, Phase.RUNNING, now)
    return history.lines(len(events))


def test_only_the_latest_inputs_are_kept():
    lines = lines_of(*(Arrived(f"site-{number}", again=False) for number in range(10_000)))
    assert len(lines) == MAX_INPUTS
    assert lines[-1] == "1.0 s ago, running: site-9999 joined"


def test_a_run_of_ticks_takes_one_line():
    assert lines_of(Arrived("a", again=True), *[Tick()] * 500) == [
        "501.0 s ago, running: a joined again",
        "1.0 s ago, running: the timeouts were checked",
    ]


def test_no_metric_payload_or_error_text_is_kept():
    record = ccwf.Round(absent={"b": "SECRET"}, best="SECRET")
    messages = [
        Answer(1, "SECRET", b"SECRET"),
        Report(0, 1, ccwf.StatusReport(error="SECRET"), files={"last": "SECRET"}),
        Commit(1, 0, True, False, record, digest=b"SECRET"),
        Died("SECRET"),
    ]
    lines = lines_of(*(Received("a", message) for message in messages), Fault("a", "SECRET"))
    assert len(lines) == 5
    assert "SECRET" not in "".join(lines)


def test_a_sites_action_cannot_forge_a_line_or_fill_the_log():
    [line] = lines_of(Received("a", Report(0, 1, ccwf.StatusReport(action="x\n\x1b[2J" * 10_000))))
    assert line.isprintable()
    assert len(line) < 300


def test_a_job_that_is_stuck_for_an_hour_logs_what_led_to_that_and_no_heartbeats(caplog):
    async def freeze_b(federation):
        await federation.committed(0)
        federation.task_seconds["b"] = 10_000

    with caplog.at_level(logging.INFO, "ccwf"):
        outcome = run_job(Swarm(num_rounds=5), story=freeze_b)
    assert "progress_timeout" in outcome.error["message"]
    [logged] = [message for message in caplog.messages if "a timeout interrupts the job" in message]
    assert "workflow swarm is running, with view 1\nready: a, b, c\n" in logged
    assert "committed round 0 in view 1" in logged


def test_a_stuck_job_is_described_once_while_it_still_runs_and_again_when_it_is_aborted(caplog):
    def described():
        return [record for record in caplog.records if " s ago, " in record.getMessage()]

    async def freeze_b_and_give_up(federation):
        await federation.committed(0)
        federation.task_seconds["b"] = 10_000
        await asyncio.sleep(1700)
        assert described() == []
        await asyncio.sleep(1700)
        assert (len(described()), federation.over) == (1, False)
        federation.machines["server"].end.abort("by boss")

    with caplog.at_level(logging.INFO, "ccwf"):
        outcome = run_job(Swarm(num_rounds=5), story=freeze_b_and_give_up)
    assert outcome.status == "FINISHED:ABORTED"
    stuck, aborted = described()
    assert stuck.getMessage().startswith("no progress for 1800 s: workflow swarm is running")
    assert aborted.getMessage().startswith("the job is aborted: workflow swarm is running")
    for record in (stuck, aborted):
        assert f"b reported in view 1, round {record.fields['round']}: training" in record.getMessage()
        assert (record.fields["job"], record.fields["workflow"]) == (JOB, "swarm")


def test_a_silent_site_that_fails_the_job_is_shown_in_its_state(caplog):
    async def lose_b(federation):
        await federation.committed(0)
        federation.crash("b")
        await asyncio.sleep(100)

    with caplog.at_level(logging.INFO, "ccwf"):
        run_job(Swarm(num_rounds=5), story=lose_b)
    assert "ready: a, c\nsilent: b\n" in caplog.text


def test_a_failure_that_explains_itself_logs_no_history(caplog):
    with caplog.at_level(logging.INFO, "ccwf"):
        outcome = run_job(Swarm(), train=lambda weights, ctx: 1 / 0)
    assert "ZeroDivisionError" in outcome.error["message"]
    assert " s ago, " not in caplog.text


def test_an_internal_error_fails_the_job_and_logs_the_input_that_met_it(monkeypatch, caplog, supervisor_errors):
    monkeypatch.setattr(Supervisor, "_on_commit", lambda *arguments: 1 / 0)
    outcome = run_job(Swarm())
    assert (outcome.status, outcome.error["message"]) == (
        "FINISHED:ABNORMAL",
        "the server met an internal error, which it has logged",
    )
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "committed round 0 in view 1" in record.getMessage().splitlines()[-1]
    assert (record.exc_info[0], record.fields["job"]) == (ZeroDivisionError, JOB)
    assert len(supervisor_errors) == 1
    supervisor_errors.clear()
