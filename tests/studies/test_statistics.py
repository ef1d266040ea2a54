"""What `statistics` shows and withholds. tests/references compares it with pandas on real and random tables."""

import numpy as np
import pandas as pd
import pytest

from ccwf.controllers.studies.descriptive.statistics import Statistics
from tests.studies.in_step import dealt, statistics
from tests.support.studies import run_studies

NORMAL = np.random.default_rng(0).normal(size=(3, 300))


def described(values, **options):
    return statistics(dealt(pd.DataFrame({"x": values})), **options).output["columns"]["x"]


def repeated(counts):
    return [value for value, count in counts.items() for _ in range(count)]


@pytest.mark.parametrize("secure", [True, False])
def test_a_job_describes_all_columns_for_all_rows_and_each_group(secure):
    rows = pd.DataFrame({"Age": 60 + 9 * NORMAL[0], "dose": NORMAL[1], "sex": np.where(NORMAL[2] > 0, "F", "M")})
    rows.loc[:59, "dose"] = None
    rows["name"] = [f"patient {index}" for index in range(300)]

    outcome = run_studies(dict(zip("abc", dealt(rows), strict=True)), Statistics(by="sex"), secure=secure)

    [output] = outcome.outputs
    assert output["rows"] == 300
    assert list(output["columns"]) == ["Age", "dose"]
    assert output["columns"]["dose"]["missing"] == 60
    assert output["groups"]["F"]["columns"]["Age"]["std"] == pytest.approx(rows["Age"][rows["sex"] == "F"].std())
    assert output["correlations"]["Age"]["dose"] == pytest.approx(rows["Age"].corr(rows["dose"]))
    assert sum(output["columns"]["Age"]["histogram"]["counts"]) == 300
    assert "patient" not in str(output)


@pytest.mark.parametrize(("centre", "spread"), [(1e9, 1), (-1e15, 1e3), (0, 1e-22), (1e25, 1e24)])
def test_figures_keep_their_digits_at_any_scale(centre, spread):
    values = centre + spread * NORMAL[0]

    figures = described(values)

    assert figures["std"] == pytest.approx(np.std(values - centre, ddof=1), rel=1e-10, abs=0)
    assert abs(figures["quantiles"]["0.5"] - np.median(values)) < 0.05 * spread


def test_a_constant_has_no_spread_and_no_correlation():
    output = statistics(dealt(pd.DataFrame({"x": 0.1, "y": NORMAL[0]}))).output

    assert (output["columns"]["x"]["std"], output["correlations"]["x"]["y"]) == (0, None)


@pytest.mark.parametrize("secure", [True, False])
def test_the_extremes_change_no_quantile_and_no_bin(secure):
    values = np.sort(NORMAL[0])
    stretched = np.concatenate([[values[0] - 7], values[1:-1], [values[-1] + 9]])

    before, after = described(values, secure=secure), described(stretched, secure=secure)

    assert before["histogram"] == after["histogram"]
    assert len(before["histogram"]["counts"]) > 5
    assert before["quantiles"] == after["quantiles"]


@pytest.mark.parametrize(("count", "shown"), [(9, 0), (10, 1), (20, 3), (100, 5)])
def test_a_quantile_needs_the_floors_rows_on_both_sides(count, shown):
    assert sum(value is not None for value in described(NORMAL[0, :count])["quantiles"].values()) == shown


@pytest.mark.parametrize(
    "values",
    [
        pytest.param([1.5, 2.5, 3.5, 7.1, None, None, None, None, None], id="four numbers"),
        pytest.param(repeated({0: 98, 1: 2}), id="two ones"),
        pytest.param(repeated({0: 4, 1: 3}), id="few zeros and ones"),
        pytest.param(repeated({10: 50, 20: 47, 30: 3}), id="three values"),
        pytest.param([*[0] * 96, 11.5, 17.2, 30.1, 99.9], id="nearly constant"),
        pytest.param([*NORMAL[0], 987654.3], id="one far out"),
    ],
)
def test_a_mean_that_tells_of_a_few_rows_is_withheld_and_never_summed(values):
    run = statistics(dealt(pd.DataFrame({"x": values}, dtype=float)))

    assert (run.output["columns"]["x"]["mean"], run.output["columns"]["x"]["std"]) == (None, None)
    assert any("mean" in what for what, _ in run.withheld)
    assert all(own.dtype.kind == "i" for _, by_site in run.sent for own in by_site)


def test_no_histogram_is_shown_whose_merged_bin_the_mean_would_split():
    figures = described(repeated({0: 63, 1: 113, 2: 50, 3: 1}))

    assert figures["mean"] == pytest.approx(216 / 227)
    assert figures["histogram"] is None


@pytest.mark.parametrize("secure", [True, False])
def test_one_missing_value_is_counted_and_costs_no_other_figure(secure):
    rows = pd.DataFrame({"x": [*NORMAL[0, 1:], None], "sex": [None, *repeated({"f": 99, "m": 200})]})

    x, sex = statistics(dealt(rows), {"sex": ["f", "m"]}, secure=secure).output["columns"].values()

    assert (x["count"], x["missing"], sum(x["histogram"]["counts"])) == (299, 1, 299)
    assert sex == {"count": 299, "missing": 1, "levels": {"f": 99, "m": 200}}


def test_a_groups_few_numbers_follow_from_no_count_and_no_mean_of_the_others():
    whole = np.round(50 + 9 * NORMAL[0])
    x = [*whole[:2], *[None] * 28, *whole[2:52], *[None] * 50, *whole[52:112]]
    rows = pd.DataFrame({"x": x, "arm": repeated({"a": 30, "b": 100, "c": 60})})

    output = statistics(dealt(rows), {"arm": ["a", "b", "c"]}, "arm").output

    parts = [part["columns"]["x"] for part in (output, *output["groups"].values())]
    assert [part["count"] for part in parts] == [112, None, None, 60]
    assert [part["mean"] is None for part in parts] == [False, True, True, False]


def test_a_small_cell_of_a_group_takes_three_others_with_it():
    cells = {("a", "i"): 2, ("a", "ii"): 9, ("a", "iii"): 30, ("b", "i"): 20, ("b", "ii"): 8, ("b", "iii"): 40}
    rows = pd.DataFrame(repeated(cells), columns=["arm", "stage"])

    output = statistics(dealt(rows), {"arm": ["a", "b"], "stage": ["i", "ii", "iii"]}, "arm").output

    assert [part["columns"]["stage"]["levels"] for part in (output, *output["groups"].values())] == [
        {"i": 22, "ii": 17, "iii": 70},
        {"i": None, "ii": None, "iii": 30},
        {"i": None, "ii": None, "iii": 40},
    ]


def test_a_row_in_no_group_does_not_follow_from_all_rows_less_the_groups():
    rows = pd.DataFrame({"x": NORMAL[0], "arm": [None, *["a"] * 99, *["b"] * 200]})

    output = statistics(dealt(rows), {"arm": ["a", "b"]}, "arm").output

    assert (output["rows"], output["columns"]["x"]["mean"]) == (None, None)
    assert output["groups"]["a"]["columns"]["x"]["mean"] == pytest.approx(NORMAL[0, 1:100].mean())


def test_a_correlation_is_withheld_if_its_sums_would_show_the_row_that_lacks_a_number():
    rows = pd.DataFrame({"x": NORMAL[0], "y": NORMAL[1], "gap": [None, *NORMAL[2, 1:]]})

    correlations = statistics(dealt(rows)).output["correlations"]

    assert correlations["x"] == {"x": 1, "y": pytest.approx(rows["x"].corr(rows["y"])), "gap": None}


def test_without_masks_a_small_count_at_one_site_is_withheld_for_all():
    frames = [pd.DataFrame({"x": repeated({"u": few, "v": 20, "w": 30})}) for few in (2, 40, 40)]
    levels = {"x": ["u", "v", "w"]}

    assert statistics(frames, levels).output["columns"]["x"]["levels"] == {"u": 82, "v": 60, "w": 90}
    assert statistics(frames, levels, secure=False).output["columns"]["x"]["levels"] == {"u": None, "v": None, "w": 90}


def test_many_columns_take_no_more_sums_than_one():
    one, many = (pd.DataFrame({f"x{index}": NORMAL[0] for index in range(count)}) for count in (2, 12))

    assert statistics(dealt(many)).sums == statistics(dealt(one)).sums
