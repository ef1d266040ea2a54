"""`glm` and `cox` in a federation. tests/references compares their numbers with those of other libraries."""

import numpy as np
import pandas as pd
import pytest

from ccwf.controllers.studies.regression.cox import Cox
from ccwf.controllers.studies.regression.glm import Glm
from tests.support.studies import run_studies

COUNT = 180
RANDOM = np.random.default_rng(0)
PLACE = np.arange(COUNT)
ROWS = pd.DataFrame(
    {
        "site": np.repeat(list("abc"), COUNT // 3),
        "age": RANDOM.normal(60, 10, COUNT).round(),
        "sex": np.where(PLACE % 2, "Male", "female"),
        "days": RANDOM.exponential(100, COUNT).round(),
        "died": (PLACE // 2 % 3 > 0).astype(int),
    }
)
MALE = PLACE % 2


def linear(*predictors, outcome="days", **arguments):
    return Glm(outcome=outcome, predictors=list(predictors), **arguments)


def logistic(*predictors):
    return Glm(outcome="died", predictors=list(predictors), family="binomial")


def cox(*predictors, event="died"):
    return Cox(time="days", event=event, predictors=list(predictors))


def run(*studies, secure=True, story=None, **columns):
    return run_studies(dict(list(ROWS.assign(**columns).groupby("site"))), *studies, secure=secure, story=story)


def column(output, key):
    return np.array([each[key] for each in output["coefficients"].values()])


def test_a_linear_model_is_least_squares_on_the_complete_rows_and_withholds_a_few_dropped():
    [output] = run(linear("age", "sex"), age=ROWS["age"].mask(PLACE < 2)).outputs
    matrix = np.column_stack([np.ones(COUNT), ROWS["age"], MALE])[2:]
    estimates, [deviance], *_ = np.linalg.lstsq(matrix, ROWS["days"][2:], rcond=None)
    errors = np.sqrt(np.linalg.inv(matrix.T @ matrix).diagonal() * deviance / (COUNT - 5))
    assert list(output["coefficients"]) == ["Intercept", "age", "sex[Male]"]
    np.testing.assert_allclose([column(output, "estimate"), column(output, "std_error")], [estimates, errors], 1e-10)
    assert (output["rows"], output["dropped"], output["reference"]) == (COUNT - 2, None, {"sex": "female"})


@pytest.mark.parametrize("study", [logistic, cox])
def test_the_units_of_the_columns_do_not_matter(study):
    dose = RANDOM.integers(1, 100, COUNT)
    columns = {"dose": dose, "seconds": 1e12 + ROWS["age"] * 1e3, "moles": dose * 1e-21}
    plain, awkward = run(study("age", "dose"), study("seconds", "moles"), **columns).outputs
    for key in ("estimate", "std_error"):
        np.testing.assert_allclose(column(awkward, key)[-2:] * [1e3, 1e-21], column(plain, key)[-2:], 1e-9)


def test_the_events_are_withheld_if_they_would_show_a_few_censored_rows():
    [output] = run(cox("age", event={"status": "dead"}), status=np.where(PLACE < 3, "alive", "Dead")).outputs
    assert (output["rows"], output["events"], output["event"]) == (COUNT, None, "status[dead]")
    assert [entry["what"] for entry in output["withheld"]] == ["the number of events"]


def test_a_site_that_crashes_in_the_middle_of_a_fit_changes_no_bit():
    undisturbed = run(cox("age", "sex"))

    async def story(federation):
        await federation.after_messages(len(undisturbed.trace) * 0.85)
        assert not federation.over
        federation.crash("b")
        federation.start("b")

    assert run(cox("age", "sex"), story=story).outputs == undisturbed.outputs != []


FEW = np.isin(PLACE, [0, 61, 122, 123])
ONE = PLACE == 61
NOISE = np.random.default_rng(1).normal(size=COUNT)
REFUSALS = {
    "extreme value": (linear("age", "x"), NOISE + 999 * ONE, "the effect of 'x' rests on fewer than 5 rows"),
    "extreme value, logistic": (logistic("age", "x"), ROWS["died"] + NOISE + 999 * ONE, "the effect of 'x' rests on"),
    "extreme values, cox": (cox("sex", "x"), NOISE + 999 * np.isin(PLACE, [2, 62, 122]), "the effect of 'x' rests on"),
    "copy but for a row": (linear("age", "x"), ROWS["age"] + ONE, "the effect of 'age', 'x' rests on"),
    "copy but for four": (linear("age", "x"), ROWS["age"] * 12 + FEW, "the effect of 'age', 'x' rests on"),
    "copy, cox": (cox("age", "x"), ROWS["age"] + (PLACE == 62), "the effect of 'age', 'x' rests on"),
    "extreme outcome": (linear("age", outcome="x"), NOISE + 999 * ONE, "leaves unexplained of 'x' rests on"),
    "extreme count": (linear(outcome="x", family="poisson"), PLACE % 7 + 9999 * ONE, "unexplained of 'x' rests on"),
    "exact but for a row": (linear("age", outcome="x"), ROWS["age"] + ONE, "leaves unexplained of 'x' rests on"),
    "offset that cancels": (linear("age", offset="x"), ROWS["days"] * ~ONE, "leaves unexplained of 'days' rests on"),
    "offset that selects": (linear(family="poisson", offset="x"), -40.0 * ~ONE, "coefficients rests on"),
    "collinear": (linear("age", "sex", "x"), ROWS["age"] * 12 + 6, "the predictors 'age', 'x' are collinear"),
    "constant": (linear("age", "x"), 0.1, "constant in the complete rows has no effect to find. Leave out 'x'"),
    "constant outcome": (linear("age", outcome="x"), 0.1, "the outcome 'x' is the same in all complete rows"),
    "exact": (linear("age", outcome="x"), ROWS["age"] * 0.3, "give the outcome 'x' exactly"),
    "empty level": (linear("sex", categorical={"sex": ["other", "male", "female"]}), 0, "the level 'other' of 'sex'"),
    "constant in strata": (cox("age", "x"), PLACE // 60 * 0.1, "within each site has no effect to find. Leave out 'x'"),
    "separation": (logistic("age", "x"), ROWS["died"] * MALE, "the outcome is separated by 'x':"),
    "count": (linear(outcome="x", family="poisson"), np.where(PLACE == 62, 7.25, 1), "'x', row 4, is no whole number"),
    "offset": (linear(family="poisson", offset="x"), np.where(PLACE == 62, 7.25e2, 1), "row 4, is over 50 in size"),
    "time": (Cox(time="x", event="died", predictors=["age"]), np.where(PLACE == 62, -7.25, 1), "row 4, is a negative"),
    "rare level": (linear("x", categorical={"x": ["a", "b"]}), np.where(FEW, "b", "a"), "a level of 'x' has fewer"),
    "rare 1": (linear("x"), FEW * PLACE, "'x' has one value in all but fewer than 5"),
    "rare 0": (linear("x"), 1 - FEW, "'x' has one value in all but fewer than 5"),
    "rare 2": (linear("x"), 1 + FEW, "'x' has one value in all but fewer than 5"),
    "rare pair": (linear("sex", "x"), 1 + (MALE ^ FEW), "the table of 'sex' by 'x' has fewer than 5"),
    "rare with the outcome": (logistic("x"), ROWS["died"] ^ FEW, "the table of 'x' by 'died' has fewer than 5"),
    "rare in strata": (cox("x"), (PLACE < 60) ^ FEW, "within the sites, 'x' varies in fewer than 5"),
    "rows": (linear("age", "died", "x"), np.where(PLACE % 17, np.nan, PLACE), "4 parameters needs 12 complete rows"),
    "few events": (cox("age", "died", event="x"), PLACE % 36 == 2, "2 parameters needs 6 events"),
    "events at two sites": (cox("age", event="x"), PLACE < 100, "a secure fit needs events at 3 sites"),
}


@pytest.mark.parametrize(("study", "x", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_fit_that_has_no_answer_or_would_show_too_much_says_why(study, x, message):
    outcome = run(study, x=x)
    assert message in outcome.error["message"] and "25" not in outcome.error["message"]  # no cell
    assert not outcome.outputs


def test_a_row_that_is_extreme_in_two_columns_is_refused_though_it_dominates_neither_coefficient():
    outcome = run(linear("age", "x"), age=ROWS["age"] + 9990 * ONE, x=NOISE + 999 * ONE)
    assert "a combination of the coefficients rests on fewer than 5 rows" in outcome.error["message"]


def test_five_rows_may_carry_a_coefficient_and_a_refusal_keeps_the_outputs_before_it():
    outcome = run(
        linear("age", "five"), linear("age", "four"), five=ROWS["age"] + (FEW | (PLACE == 7)), four=ROWS["age"] + FEW
    )
    assert "'four' rests on" in outcome.error["message"]
    assert [list(output["coefficients"]) for output in outcome.outputs] == [["Intercept", "age", "five"]]


@pytest.mark.parametrize(
    ("study", "x", "message"),
    [
        (linear("x"), 1 + (PLACE > 57), "fewer than 5 complete rows at one of the sites"),
        (linear("age", "x"), np.where(PLACE < 54, np.nan, PLACE), "needs 9 complete rows at each site"),
    ],
)
def test_without_secure_sums_the_limits_apply_to_each_site(study, x, message):
    assert run(study, x=x).outputs
    assert message in run(study, x=x, secure=False).error["message"]
