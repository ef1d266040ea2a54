"""The arithmetic of a fit, on one site's rows."""

import asyncio

import numpy as np
import pytest

from ccwf.controllers.studies.regression import newton
from ccwf.controllers.studies.regression.cox_likelihood import CoxLikelihood
from ccwf.controllers.studies.regression.glm_likelihood import GlmLikelihood

ROWS = 300
RANDOM = np.random.default_rng(0)
NOISE, DOSE = RANDOM.normal(size=(2, ROWS))
COIN = RANDOM.integers(0, 2, ROWS).astype(float)
TIME = np.arange(ROWS, dtype=float)
IS_RARE = TIME < 6


def standardized(*columns):
    return np.array([(column - column.mean()) / column.std() for column in columns])


def glm(family, outcome, *columns):
    return GlmLikelihood(family, standardized(*columns), outcome.astype(float), np.zeros(ROWS)), len(columns) + 1


def cox(time, event, *columns):
    return CoxLikelihood(standardized(*columns), time, event.astype(float)), len(columns)


def maximum_of(likelihood, parameters):
    async def derivatives_at(point):
        return likelihood.derivatives(point)

    return asyncio.run(newton.maximize(derivatives_at, np.zeros(parameters)))


def efron_by_its_definition(columns, time, event, point):
    linear, deviance = point @ columns, 0.0
    for moment in np.unique(time[event == 1]):
        at_risk, tied = linear[time >= moment], linear[(time == moment) & (event == 1)]
        weights, tied_weights = np.exp(at_risk - at_risk.max()), np.exp(tied - at_risk.max())
        totals = weights.sum() - np.arange(len(tied)) / len(tied) * tied_weights.sum()
        deviance += 2 * (np.log(totals) + at_risk.max() - tied).sum()
    return deviance


@pytest.mark.parametrize("slope", [0.5, -400.0], ids=["ordinary", "beyond the range of exp"])
def test_the_cox_likelihood_is_efrons_and_has_its_derivatives(slope):
    columns, time, point = standardized(NOISE, TIME), TIME // 7, np.array([0.3, slope])
    likelihood = CoxLikelihood(columns, time, COIN)
    found = likelihood.derivatives(point)
    assert found.deviance == pytest.approx(efron_by_its_definition(columns, time, COIN, point), rel=1e-12)
    for place, change in enumerate(np.eye(2) * 1e-4):
        after, before = likelihood.derivatives(point + change), likelihood.derivatives(point - change)
        assert found.score[place] == pytest.approx((before.deviance - after.deviance) / 4e-4, rel=1e-5)
        assert found.information[place] == pytest.approx((before.score - after.score) / 2e-4, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        glm("binomial", DOSE > 0.3, NOISE, DOSE),
        glm("binomial", COIN * ~IS_RARE, NOISE, IS_RARE),
        glm("poisson", COIN * ~IS_RARE * 3, NOISE, IS_RARE),
        cox(TIME, COIN, NOISE, TIME),
        cox(TIME[::-1], COIN * ~IS_RARE, NOISE, IS_RARE),
        cox(TIME, COIN + IS_RARE > 0, NOISE, IS_RARE),
    ],
    ids=["complete", "partial", "no counts", "ordered times", "no events", "the first to die"],
)
def test_separation_is_laid_at_the_column_that_causes_it(model):
    with pytest.raises(newton.Separation) as failure:
        maximum_of(*model)
    last = model[1] - 1
    assert last in failure.value.columns and last - 1 not in failure.value.columns


@pytest.mark.parametrize(
    "model",
    [
        cox(np.where(TIME == 6, 4.5, TIME), np.ones(ROWS), NOISE, IS_RARE),
        glm("poisson", (COIN + 1) * np.where(IS_RARE, 1e4, 1), NOISE, IS_RARE),
        glm("binomial", DOSE + RANDOM.logistic(0, 0.05, ROWS) > 0, NOISE, DOSE),
    ],
    ids=["cox", "poisson", "binomial"],
)
def test_a_steep_maximum_is_found_and_not_taken_for_separation(model):
    maximum = maximum_of(*model)
    there = model[0].derivatives(maximum.point)
    np.testing.assert_allclose(there.score, 0, atol=1e-8)
    np.testing.assert_allclose(maximum.covariance @ there.information, np.eye(model[1]), atol=1e-7)


def test_only_the_columns_that_are_collinear_are_named():
    with pytest.raises(newton.CollinearColumns) as failure:
        maximum_of(*glm("gaussian", TIME, DOSE, NOISE, COIN, 3 * DOSE - COIN + 7))
    assert failure.value.columns == [1, 3, 4]


def test_a_fit_that_runs_out_of_steps_has_no_answer(monkeypatch):
    monkeypatch.setattr(newton, "MAX_POINTS", 2)
    with pytest.raises(newton.NoConvergence):
        maximum_of(*glm("binomial", DOSE + NOISE > 0, DOSE))
