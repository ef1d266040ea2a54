"""jobs/lung-survival as its README has it, against the reference libraries on the pooled rows."""

import re
import runpy

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from lifelines import CoxPHFitter, KaplanMeierFitter
from statsmodels.duration.survfunc import survdiff

from ccwf.job.files.bundle import files_of, make_bundle
from ccwf.report.html.page import write_report
from ccwf.report.terminal.summary import summary
from ccwf.testing import run_job
from tests.end_to_end.harness import ROOT

JOB = ROOT / "jobs" / "lung-survival"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lung")
    runpy.run_path(JOB / "write_tables.py")["write_tables"](folder / "data")
    result = run_job(JOB, data=folder / "data")  # in memory, which takes a third of a simulation's time
    write_report(result, folder / "run")
    (folder / "printed.txt").write_text(summary(result))
    return folder


@pytest.fixture(scope="module")
def pooled(folder):
    rows = pd.concat((pd.read_csv(path).assign(site=path.stem) for path in folder.glob("data/*")), ignore_index=True)
    assert (len(rows), rows["site"].nunique()) == (227, 18)
    return rows.assign(dead=rows["status"] == "dead", female=1.0 * (rows["sex"] == "female"))


def table(folder, name):
    return pd.read_csv(folder / "run" / "report-tables" / f"{name}.csv")


def test_the_characteristics_are_the_pooled_ones(folder, pooled):
    ages = table(folder, "statistics/characteristics").query("column == 'age'")
    groups = [pooled["age"], *(pooled["age"][pooled["sex"] == sex] for sex in ("male", "female"))]
    assert ages["group"].fillna("").tolist() == ["", "male", "female"]
    for name in ("count", "mean", "std"):
        assert ages[name].tolist() == pytest.approx([group.agg(name) for group in groups], abs=1e-8)


def test_the_regression_is_that_of_statsmodels(folder, pooled):
    expected = smf.glm("weight_loss ~ age + female + ecog", pooled).fit()
    terms = table(folder, "weight_loss/coefficients")
    assert terms["term"].tolist() == ["Intercept", "age", "sex[female]", "ecog"]
    assert terms["estimate"].tolist() == pytest.approx(expected.params.tolist(), abs=1e-8)
    assert terms["std_error"].tolist() == pytest.approx(expected.bse.tolist(), abs=1e-8)


def test_the_hazard_ratios_are_those_of_lifelines(folder, pooled):
    rows = pooled[["age", "female", "ecog", "weight_loss", "days", "dead", "site"]].dropna()
    exact = {"precision": 1e-14, "r_precision": 1e-16}
    expected = CoxPHFitter().fit(rows, "days", "dead", strata="site", fit_options=exact).summary
    terms = table(folder, "cox/coefficients")
    for ours, theirs in (("", ""), ("_low", " lower 95%"), ("_high", " upper 95%")):
        assert terms[f"hazard_ratio{ours}"].tolist() == pytest.approx(expected[f"exp(coef){theirs}"].tolist(), abs=1e-8)


def test_the_curves_are_those_of_lifelines_on_the_merged_intervals(folder, pooled):
    curves = table(folder, "kaplan_meier/survival").groupby("group")
    assert set(curves.groups) == {"male", "female"}
    for sex, curve in curves:
        rows = pooled[pooled["sex"] == sex]
        ends = curve["time"].to_numpy()
        merged = [*ends, ends[-1]]
        dead = rows["dead"] & (rows["days"] <= ends[-1])
        times = pd.Series([merged[index] for index in ends.searchsorted(rows["days"])], rows.index)
        for end, early in zip(ends, curve["at_risk"] - curve["exposed"], strict=True):
            times[rows.index[(times == end) & ~dead][:early]] -= 1
        expected = KaplanMeierFitter().fit(times, dead).survival_function_at_times(ends)
        assert curve["survival"].tolist() == pytest.approx(expected.tolist(), abs=1e-8)
        exact = KaplanMeierFitter().fit(rows["days"], rows["dead"]).survival_function_at_times(ends)
        assert curve["survival"].tolist() == pytest.approx(exact.tolist(), abs=0.035)


def test_the_log_rank_test_is_that_of_statsmodels_on_the_exact_days(folder, pooled):
    statistic, p = survdiff(pooled["days"], 1 * pooled["dead"], pooled["sex"], strata=pooled["site"])
    assert table(folder, "kaplan_meier/log_rank").iloc[0].tolist() == pytest.approx([statistic, 1, p], abs=1e-8)


def test_the_readme_shows_what_the_job_prints(folder):
    shown = re.search(r"```text\n(.*?)```", (JOB / "README.md").read_text(), re.DOTALL)[1]
    printed = (folder / "printed.txt").read_text().splitlines()
    assert [line for line in shown.splitlines() if line not in (*printed, "...")] == []


def test_the_job_brings_no_code():
    assert set(files_of(make_bundle(JOB).data)) == {"README.md", "job.yaml"}
