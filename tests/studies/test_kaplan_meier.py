"""What `kaplan_meier` shows and withholds. tests/references compares it with lifelines."""

import numpy as np
import pandas as pd
import pytest

from ccwf.controllers.studies.descriptive.kaplan_meier import KaplanMeier
from ccwf.controllers.studies.study import Refusal
from tests.studies.in_step import dealt, kaplan_meier
from tests.support.studies import run_studies


def cohort(counts):
    """`counts` has the number of rows with each (time, event)."""
    return pd.DataFrame([row for row, count in counts.items() for _ in range(count)], columns=["time", "event"])


def run(rows, **arguments):
    return run_studies(dict(zip("abc", dealt(rows), strict=True)), KaplanMeier(time="time", **arguments))


def test_a_job_gives_each_groups_curve_and_compares_them():
    worse = cohort({(0, "dead"): 20, (2, "dead"): 30, (2, "alive"): 10, (3, "alive"): 20}).assign(arm="A")
    better = cohort({(1, "dead"): 10, (2, "dead"): 10, (3, "alive"): 60}).assign(arm="B")

    [output] = run(pd.concat([worse, better]), event={"event": "dead"}, by="arm").outputs

    curve = output["groups"]["A"]
    assert (curve["time"], curve["at_risk"], curve["events"]) == ([1, 2, 3], [80, 60, 20], [20, 30, 0])
    assert curve["survival"] == [0.75, 0.375, 0.375]
    assert (curve["low"][0], curve["high"][0]) == pytest.approx((0.6398, 0.8308), abs=1e-4)
    assert output["log_rank"]["p"] < 1e-4
    assert (output["dropped"], output["withheld"]) == (0, [])


def test_a_negative_time_fails_the_job_by_its_row():
    outcome = run(cohort({(5, 1): 30, (-77, 1): 1}), event="event")

    assert "column 'time', row 12, is negative" in str(outcome.error)
    assert "77" not in str(outcome.error)


@pytest.mark.parametrize("secure", [True, False])
@pytest.mark.parametrize("interval", [None, 1])
@pytest.mark.parametrize(("one", "another"), [(131, 168), (700, 98765)])
def test_a_lone_event_time_changes_nothing_in_the_output(secure, interval, one, another):
    others = {(100, 1): 30, (300, 1): 30, (400, 0): 30, (500, 1): 30}

    first, second = (
        kaplan_meier(dealt(cohort(others | {(time, 1): 1})), interval=interval, secure=secure).output
        for time in (one, another)
    )

    assert first == second
    assert len(first["groups"]["all"]["time"]) >= 3


@pytest.mark.parametrize("secure", [True, False])
def test_the_only_event_of_a_group_changes_nothing_that_leaves_a_site(secure):
    many = cohort({(100, 1): 30, (300, 1): 30, (400, 0): 30}).assign(arm="many")

    first, second = (
        kaplan_meier(
            dealt(pd.concat([many, cohort({(time, 1): 1, (400, 0): 29}).assign(arm="one")])), ["many", "one"], 1, secure
        )
        for time in (17, 333)
    )

    np.testing.assert_equal([own for _, own in first.sent], [own for _, own in second.sent])
    assert first.output["groups"]["many"]["events"][0] == 30
    assert (first.output["groups"]["one"], first.output["log_rank"]) == (None, None)
    assert [what for what, _ in first.withheld] == ["the curve where arm is one"]


def test_a_few_censored_rows_do_not_follow_from_the_numbers_at_risk():
    rows = cohort({(1, 1): 20, (1, 0): 2, (2, 1): 20, (2, 0): 3, (3, 1): 20, (3, 0): 9})

    curve = kaplan_meier(dealt(rows)).output["groups"]["all"]

    assert (curve["time"], curve["at_risk"], curve["events"]) == ([2, 3], [74, 29], [40, 20])


def test_rows_censored_before_an_intervals_events_are_not_exposed_to_them_and_are_rounded():
    rows = cohort({(2, 0): 11, (7, 1): 20, (7, 0): 10, (20, 1): 20, (20, 0): 29})

    curve = kaplan_meier(dealt(rows), interval=10).output["groups"]["all"]

    assert (curve["at_risk"], curve["exposed"], curve["survival"][0]) == ([90, 49], [80, 49], 0.75)


def test_a_group_gets_steps_that_another_has_too_few_events_for():
    many = cohort({(time, 1): 10 for time in (1, 2, 3, 4)} | {(4, 0): 20}).assign(arm="many")
    few = cohort({(time, 1): 3 for time in (1, 2, 3, 4)} | {(4, 0): 20}).assign(arm="few")

    curves = kaplan_meier(dealt(pd.concat([many, few])), ["many", "few"]).output["groups"]

    assert (curves["many"]["time"], curves["few"]["time"]) == ([1, 2, 3, 4], [2, 4])


@pytest.mark.parametrize(("shared", "why"), [(0, "no site has an event"), (2, "fewer rows or events")])
def test_groups_that_hardly_share_a_site_get_curves_and_no_test(shared, why):
    a, b = (cohort({(1, 1): 20, (2, 1): 20, (3, 0): 20}).assign(arm=arm) for arm in "ab")

    run = kaplan_meier([pd.concat([a, b[:shared]]), b[shared:]], ["a", "b"])

    assert all(run.output["groups"].values())
    assert run.output["log_rank"] is None
    assert [(what, why in reason) for what, reason in run.withheld] == [("the log-rank test", True)]


def test_an_interval_that_is_far_too_short_is_refused():
    with pytest.raises(Refusal, match="over 10,000 intervals"):
        kaplan_meier(dealt(cohort({(500, 1): 30})), interval=0.001)


@pytest.mark.parametrize("interval", [0.0, -1.0])
def test_an_interval_must_be_a_length(interval):
    assert [name for name, _ in KaplanMeier(time="t", event="e", interval=interval).check()] == ["interval"]
