"""`glm` and `cox` under the default policy, against statsmodels and lifelines on the pooled rows."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter
from lifelines.datasets import load_lung

from ccwf.controllers.studies.regression.cox import Cox
from ccwf.controllers.studies.regression.glm import Glm
from tests.support.studies import run_studies

HEART_COLUMNS = [
    "age",
    "sex",
    "cp",
    "trestbps",
    "chol",
    "fbs",
    "restecg",
    "thalach",
    "exang",
    "oldpeak",
    "slope",
    "ca",
    "thal",
    "num",
]
FAMILIES = {"gaussian": sm.families.Gaussian, "binomial": sm.families.Binomial, "poisson": sm.families.Poisson}


def pooled(rows, study, *others):
    """The complete rows, and their matrix with the names that a study gives its coefficients."""
    rows = rows.dropna(subset=[*study.predictors, *others])
    matrix = {}
    for name in study.predictors:
        if name in (study.categorical or ()):
            levels = sorted(rows[name].unique())[1:]
            matrix |= {f"{name}[{str(level).removesuffix('.0')}]": rows[name] == level for level in levels}
        else:
            matrix[name] = rows[name]
    return rows, pd.DataFrame(matrix).astype(float)


def by_statsmodels(rows, study):
    rows, matrix = pooled(rows, study, study.outcome, *filter(None, [study.offset]))
    matrix.insert(0, "Intercept", 1.0)
    model = sm.GLM(rows[study.outcome], matrix, FAMILIES[study.family](), offset=rows.get(study.offset))
    # Its standard errors use the weights of the step before the last, so it goes on until the estimates stand still.
    fit = model.fit(tol=1e-11, tol_criterion="params", use_t=study.family == "gaussian")
    table = np.column_stack([fit.params, fit.bse, fit.pvalues, fit.conf_int()])
    return dict(zip(matrix, table, strict=True)), {
        "rows": len(rows),
        "deviance": pytest.approx(fit.deviance, rel=1e-9),  # statsmodels' loses digits on huge counts
    }


def by_lifelines(rows, study):
    rows, matrix = pooled(rows, study, study.time, study.event)
    frame = matrix.join(rows[[study.time, study.event, "site"]])
    options = {"precision": 1e-24, "r_precision": 0, "step_size": 1.0}  # the first is the square of a distance
    fit = CoxPHFitter().fit(frame, study.time, study.event, strata=["site"], fit_options=options)
    table = fit.summary[["coef", "se(coef)", "p", "coef lower 95%", "coef upper 95%"]]
    return dict(zip(table.index, table.to_numpy(), strict=True)), {"rows": len(rows), "events": rows[study.event].sum()}


def assert_pooled_answers(rows, *studies, empty_sites=(), secure=True):
    sites = sorted({*rows["site"], *empty_sites})
    outcome = run_studies({site: rows[rows["site"] == site] for site in sites}, *studies, secure=secure)
    assert len(outcome.outputs) == len(studies), outcome.error
    for study, output in zip(studies, outcome.outputs, strict=True):
        expected, totals = (by_lifelines if isinstance(study, Cox) else by_statsmodels)(rows, study)
        assert output["min_cell"] == 5
        assert list(output["coefficients"]) == list(expected)
        for name, found in output["coefficients"].items():
            found = [found[key] for key in ("estimate", "std_error", "p", "low", "high")]
            np.testing.assert_allclose(found, expected[name], rtol=0, atol=1e-8, err_msg=name)
        assert {key: output[key] for key in totals} == totals
        dropped = len(rows) - output["rows"]
        assert output["dropped"] == (None if 0 < dropped < 5 else dropped)


def test_the_lung_data_of_18_institutions():
    rows = load_lung().dropna(subset="inst")
    rows["site"] = [f"inst-{number:.0f}" for number in rows["inst"]]
    assert rows["site"].nunique() == 18
    predictors = ["age", "sex", "ph.ecog", "wt.loss"]
    assert_pooled_answers(
        rows,
        Cox(time="time", event="status", predictors=predictors),
        Glm(outcome="status", predictors=predictors, family="binomial"),
    )


@pytest.fixture
def heart():
    if not (folder := os.environ.get("CCWF_HEART_DATA")):
        pytest.skip("CCWF_HEART_DATA names no folder with the heart data")
    tables = [
        pd.read_csv(path, names=HEART_COLUMNS, na_values="?").assign(site=path.name.split(".")[1])
        for path in sorted(Path(folder).glob("processed.*.data"))
    ]
    rows = pd.concat(tables, ignore_index=True)
    return rows.assign(disease=(rows["num"] > 0).astype(int))


def test_the_heart_data_of_four_hospitals(heart):
    predictors = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "oldpeak"]
    assert_pooled_answers(
        heart,
        Glm(outcome="disease", predictors=[*predictors, "thalach"], categorical=["cp", "restecg"], family="binomial"),
        Glm(outcome="disease", predictors=["age", "sex", "cp", "exang"], categorical=["cp"], family="binomial"),
        Glm(outcome="thalach", predictors=predictors, categorical=["cp"]),
        Glm(outcome="num", predictors=predictors, categorical=["cp"], family="poisson"),
        Cox(time="age", event="disease", predictors=predictors[1:], categorical=["cp"]),  # for its many ties
    )


def test_four_patients_with_typical_angina_and_angina_on_exercise_stop_a_fit(heart):
    study = Glm(outcome="disease", predictors=["cp", "exang", "oldpeak"], categorical=["cp"], family="binomial")
    outcome = run_studies(dict(list(heart.groupby("site"))), study)
    assert "the table of 'cp' by 'exang' has fewer than 5" in outcome.error["message"]


def test_two_hospitals_without_secure_sums(heart):
    assert_pooled_answers(
        heart[heart["site"].isin(["cleveland", "hungarian"])],
        Glm(outcome="disease", predictors=["age", "sex", "thalach", "exang"], family="binomial"),
        Cox(time="age", event="disease", predictors=["sex", "thalach", "exang"]),
        secure=False,
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_splits_with_empty_sites_and_missing_values(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(400, 900))
    rows = pd.DataFrame(
        {
            "age": random.normal(60, 10, count),
            "dose": random.exponential(10.0 ** random.integers(-1, 4), count),
            "smoker": random.integers(1, 3, count),
            "stage": random.choice(["early", "late", "middle"], count),
            "exposure": random.normal(0, 0.5, count),
        }
    )
    linear = (rows["age"] - 60) / 25 + (rows["stage"] == "late") * random.normal(0, 0.4) + (rows["smoker"] - 1.5) / 2
    rows["pressure"] = 120 + 10 * linear + random.normal(0, 8, count)
    rows["ill"] = (random.logistic(size=count) < linear).astype(int)
    rows["visits"] = random.poisson(np.exp(linear + rows["exposure"]))
    rows["days"] = (random.exponential(30 * np.exp(-linear))).round(random.integers(-1, 3))  # from many ties to few
    rows["died"] = random.binomial(1, 0.7, count)
    rows = rows.mask(random.random(rows.shape) < random.choice([0, 0.001, 0.05]))
    # Three sites have most rows. Others have a handful or none, and one may have no complete row or no event.
    shares = np.append(random.dirichlet([3, 3, 3]) * 0.98, [0.012, 0.005, 0.003])
    rows["site"] = random.choice(random.permutation(list("abcdef")), count, p=shares)
    rows.loc[rows["site"] == rows["site"].value_counts().index[-2], "died"] = 0 if seed % 2 else np.nan
    model = {"predictors": ["age", "dose", "smoker", "stage"], "categorical": ["stage"]}
    assert_pooled_answers(
        rows,
        Glm(outcome="pressure", offset=[None, "exposure"][seed % 2], **model),
        Glm(outcome="ill", family="binomial", offset=["exposure", None][seed % 2], **model),
        Glm(outcome="visits", family="poisson", offset="exposure", **model),
        Cox(time="days", event="died", **model),
        empty_sites=["0", "z"][: seed % 3],
    )


def test_rare_and_steep_outcomes_huge_counts_near_copies_heavy_ties_and_a_site_without_events():
    random = np.random.default_rng(0)
    count = 1500
    x = random.normal(size=count)
    rows = pd.DataFrame({"site": random.choice(list("abcd"), count), "x": x, "skewed": random.lognormal(size=count)})
    rows["near_x"] = x + random.normal(0, 0.003, count)
    rows["rare"] = (random.logistic(size=count) < x - 5).astype(int)
    rows["steep"] = (random.logistic(size=count) < 15 * x).astype(int)
    rows["huge"] = random.poisson(np.exp(18 + x / 2))
    rows["years"] = random.exponential(np.exp(-x)).round().clip(max=3)  # four times, and the most common is 0
    rows["died"] = random.binomial(1, 0.7, count) * (rows["site"] != "d")
    assert_pooled_answers(
        rows,
        Glm(outcome="rare", predictors=["x", "skewed"], family="binomial"),
        Glm(outcome="steep", predictors=["x"], family="binomial"),
        Glm(outcome="huge", predictors=["x", "skewed"], family="poisson"),
        Glm(outcome="skewed", predictors=["x", "near_x"]),
        Cox(time="years", event="died", predictors=["x", "near_x", "skewed"]),
    )


@pytest.mark.parametrize("level", ["early", "late"])  # the reference, and another
def test_a_level_without_events_is_refused_in_every_family(level):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"stage": random.choice(["early", "late", "middle"], 300), "days": random.exponential(size=300)}
    )
    rows["died"] = random.binomial(1, 0.5, 300) * (rows["stage"] != level)
    for study in (
        Glm(outcome="died", predictors=["stage"], family="binomial"),
        Glm(outcome="died", predictors=["stage"], family="poisson"),
        Cox(time="days", event="died", predictors=["stage"]),
    ):
        outcome = run_studies({site: rows[place::3] for place, site in enumerate("abc")}, study)
        assert "the outcome is separated by 'stage'" in outcome.error["message"]
