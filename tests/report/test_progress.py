import io
import os

import pytest
from rich.console import Console

from ccwf.protocol.events import JobStarted, Logged, Notice, RoundFinished, SiteActive, WorkflowStarted
from ccwf.report.terminal.live import Board
from ccwf.report.terminal.progress import show_progress
from ccwf.workflow.records import Round, Score
from tests.report.story import COMPLETED, CROSS, STARTED, SWARM, scored


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, *events):
    with show_progress(stream) as add:
        for event in events:
            add(event)
    return stream


def screen(*events, width=60):
    board, console = Board(), Console(file=io.StringIO(), width=width)
    for event in events:
        board.add(event)
    console.print(board)
    return console.file.getvalue()


def test_a_pipe_gets_a_line_per_round_and_notice():
    stream = shown(
        io.StringIO(),
        STARTED,
        WorkflowStarted("swarm", "swarm", 10, 20),
        SiteActive("a", 10, "training", True),
        Logged("a", "swarm", 10, "lr", 0.1),
        scored(10, 0.5, best=True),
        Notice(0, "site_lost", "b", 11, "silent\x1b[2J"),
        scored(11, 0.25, absent={"b": "lost"}),
        RoundFinished("swarm", 12, 0.003, Round(contributors={"a": Score(1, {"loss": 2.0})})),
        COMPLETED,
    )
    assert stream.getvalue().splitlines() == [
        "Job digits started on 2 sites",
        "swarm: started",
        "swarm: round 10 (1/20) in 500 ms; accuracy 0.5000; best accuracy so far",
        r"notice: site_lost, b, round 11: silent\x1b[2J",
        "swarm: round 11 (2/20) in 500 ms; accuracy 0.2500; absent: b",
        "swarm: round 12 (3/20) in 3 ms; training loss 2.0000",
    ]


def test_a_workflow_that_the_server_takes_up_again_has_started_once():
    assert shown(io.StringIO(), SWARM, SWARM).getvalue() == "swarm: started\n"


def test_lines_are_flushed_in_whatever_encoding_the_stream_has():
    stream = shown(
        io.TextIOWrapper(io.BytesIO(), "ascii", "backslashreplace"), WorkflowStarted("zürich", "swarm", 0, 1)
    )
    assert stream.buffer.getvalue() == b"z\\xfcrich: started\n"


def test_a_closed_pipe_fails_neither_the_job_nor_later_output():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream:
        print("summary", file=shown(stream, STARTED, SWARM, scored(0, 0.5)), flush=True)


def test_a_dumb_terminal_gets_plain_lines(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    assert shown(Terminal(), SWARM).getvalue() == "swarm: started\n"


def test_an_interrupt_restores_the_cursor(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    stream = Terminal()
    with pytest.raises(KeyboardInterrupt), show_progress(stream):
        raise KeyboardInterrupt
    assert stream.getvalue().rindex("\x1b[?25h") > stream.getvalue().rindex("\x1b[?25l")


def test_fast_rounds_are_not_drawn_one_by_one(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    rounds = [scored(number, 0.5) for number in range(2000)]
    stream = shown(Terminal(), STARTED, WorkflowStarted("swarm", "swarm", 0, 2000), *rounds)
    assert 1 <= stream.getvalue().count("elapsed") < 100


def test_the_display_shows_round_metrics_time_left_and_who_is_working():
    text = screen(
        STARTED,
        SWARM,
        scored(0, 0.5, best=True, seconds=30),
        scored(2, 0.625, seconds=2),
        scored(1, 0.75, best=True, seconds=2),
        *(SiteActive(site, 3, "training", True) for site in "abc"),
        SiteActive("b", 3, "waiting", False),
        Notice(0, "site_lost", "c", 3, "silent"),
    )
    assert "swarm round 3 (4/20)" in text
    assert "34.0 s left" in text
    assert [line.strip() for line in text.splitlines()[2:]] == [
        "after round 2: accuracy 0.6250",
        "best is round 1: accuracy 0.7500",
        "training: a",
        "site_lost, c, round 3: silent",
    ]


def test_a_new_workflow_starts_with_a_clean_display():
    assert screen(STARTED, SWARM, scored(0, 0.5, best=True), CROSS).splitlines()[1:] == ["cross"]


def test_a_thousand_sites_fit_in_a_small_window():
    sites = tuple(f"site-{number}" for number in range(1000))
    active = [SiteActive(site, 1, "training" if n < 900 else f"step {n}", True) for n, site in enumerate(sites)]
    notices = [Notice(0, "slow", site, 1, "very\nlong " * 50) for site in sites]
    lines = screen(JobStarted("j", "big", sites, "", {}, 0), SWARM, scored(0, 0.5), *active, *notices).splitlines()
    assert len(lines) <= 12
    assert max(map(len, lines)) <= 60
    assert "  training: site-0, site-1, site-2, site-3 and 896 more" in lines


def test_escapes_for_an_ascii_terminal_do_not_make_a_line_wrap():
    board = Board()
    board.add(Notice(0, "slow", "a", 1, "東京" * 50))
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    Console(file=stream, width=40).print(board)
    notice = stream.buffer.getvalue().splitlines()[-1]
    assert notice.startswith(rb"  slow, a, round 1: \u6771")
    assert len(notice) == 40


def test_markup_and_escapes_in_names_stay_text():
    assert r"[/red]:smile:: [bold]a\x1b[2J" in screen(SiteActive("[bold]a\x1b[2J", 0, "[/red]:smile:", True))
