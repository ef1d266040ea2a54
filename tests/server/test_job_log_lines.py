import logging
from types import SimpleNamespace

import pytest

from ccwf.execution.disclosure import Disclosure
from ccwf.logs.routing import route_logs
from ccwf.protocol.events import Failure, JobFinished, Notice, Status
from ccwf.server.job_log_lines import log_event


def lines_of(event):
    lines = []
    with route_logs(lambda *line: lines.append(line)):
        log_event(SimpleNamespace(job="J", name="100%"), event)
    return lines


def told_by_a_site(tmp_path, share_logs):
    code = compile("raise ValueError('Jane Doe\\nborn 1970')", tmp_path / "task.py", "exec")
    with pytest.raises(ValueError, match="Jane") as raised:
        exec(code)
    with route_logs(lambda *line: None):
        return Disclosure(share_logs=share_logs, deployed=True).put_in_words(raised.value, tmp_path)


def test_a_failure_is_one_line_with_its_place_and_its_cause():
    failure = Failure(Status.EXECUTION_EXCEPTION, "no report\nfor 90 s", "north", "swarm", 3)
    [(level, line, fields)] = lines_of(JobFinished(failure, {}))
    assert (level, line) == (logging.WARNING, "job J (100%) is FINISHED:EXECUTION_EXCEPTION: no report for 90 s")
    place = {"site": "north", "workflow": "swarm", "round": 3}
    assert fields == {"kind": "job_ended", "job": "J", "status": "FINISHED:EXECUTION_EXCEPTION", **place}


@pytest.mark.parametrize("share_logs", [True, False])
def test_the_text_of_an_error_stays_out_even_if_the_site_shares_it(tmp_path, share_logs):
    text = told_by_a_site(tmp_path, share_logs)
    assert ("Jane" in text) == share_logs
    for event in JobFinished(Failure(Status.EXECUTION_EXCEPTION, text), {}), Notice(0, "site_lost", "north", 1, text):
        [(_, line, fields)] = lines_of(event)
        assert "ValueError (task.py:1)" in line
        assert "Jane" not in f"{line} {fields}"


def test_of_the_notices_only_those_about_a_sites_absence_are_logged():
    [(_, line, fields)] = lines_of(Notice(0, "site_returned", "north", 4, "it enters at the next round"))
    assert line == "job J (100%) has regained north: it enters at the next round"
    assert fields == {"kind": "site_returned", "job": "J", "site": "north", "round": 4}
    assert lines_of(Notice(0, "log_limit", "north", 4, "a site's own words")) == []
