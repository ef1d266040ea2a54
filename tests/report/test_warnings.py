"""A job's warnings reach whoever watches it, or reads its result."""

import io

from ccwf.protocol.events import JobStarted, Warned
from ccwf.report.html.page import write_report
from ccwf.report.recorder import document_of
from ccwf.report.result import result_from
from ccwf.report.terminal.progress import show_progress
from ccwf.report.terminal.summary import summary
from ccwf.supervision.warning_filter import MAX_WARNINGS, WarningFilter
from tests.cli.inline import ccwf
from tests.end_to_end.harness import place_of, write_job

STORY = [
    JobStarted("id", "toy", ("a", "b"), "", {}, 0),
    Warned("b", "swarm", 3, "it had <no> examples\x1b[2J"),
    Warned("b", "swarm", 4, "it had <no> examples\x1b[2J"),
    Warned(None, "swarm", 5, "there is no best model"),
]


def test_progress_the_summary_and_the_report_show_each_warning_as_text(tmp_path):
    result, shown = result_from(document_of(STORY)), io.StringIO()
    with show_progress(shown) as add:
        add(STORY[1])
    assert shown.getvalue() == "warning: swarm, b, round 3: it had <no> examples\\x1b[2J\n"
    lines = [
        "Warnings:",
        "  swarm, round 5: there is no best model",
        "  swarm, b, round 3: it had <no> examples\\x1b[2J",
    ]
    assert "\n".join(lines) in summary(result)
    assert write_report(result, tmp_path).read_text().count("it had &lt;no&gt; examples") == 1


def test_many_sites_warnings_cannot_crowd_out_one_about_the_job():
    warnings = WarningFilter()
    kept = [found for number in range(2000) for found in warnings.admit(Warned("a", "swarm", 0, str(number)))]
    assert (len(kept), kept[-1].message) == (MAX_WARNINGS + 1, "there were more warnings than are listed")
    assert warnings.admit(STORY[3]) == [STORY[3]]


def test_check_prints_the_warnings_that_it_can_foresee(tmp_path):
    job = write_job(tmp_path, workflows=[{"use": "swarm", "site_weights": {"site-1": 0}}])
    expected = f"{place_of('site_weights', job / 'job.yaml')}: site_weights gives the updates of site-1 no weight"
    assert expected in ccwf("check", job).output
