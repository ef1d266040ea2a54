"""The workflow `glm`: linear, logistic and Poisson regression."""

import math
from collections.abc import Iterator
from decimal import Context, Decimal
from typing import Any, Literal, TypedDict

import numpy as np

from ..study import Refusal
from ..table import Table
from ..variables import ColumnKind, Indicator, Variable
from . import fit
from .cells import CELL_FUNCTIONS, require_large_cells
from .dominance import dominance_share, require_no_dominant_rows
from .glm_likelihood import GlmLikelihood
from .newton import Floats, Maximum

INTERCEPT = "Intercept"
MAX_COUNT = 1e15
MAX_LOG_OFFSET = 50
_CONSTANT = 1e-14  # a spread of this share of a column's mean is that mean's error of rounding
_EXACT = 1e-20  # a variance of the residuals of this share of the outcome's is an error of rounding


class GlmModel(TypedDict, total=False):
    """What a site needs to know of the model. The later keys are added as the sums give them."""

    family: str
    outcome: str
    offset: str | None
    terms: list[fit.Term]
    means: Floats
    """Of the terms, and last of the outcome, less a gaussian model's offset."""
    scales: Floats
    """In the same order."""


# At each site, in the executor's process.


def check_ranges(table: Table, model: GlmModel) -> int:
    """Raise an error for a value that the family does not have. Returns the number of rows."""
    fit.require_ordinary_numbers(table)
    if model["family"] == "poisson":
        counts = table.numbers[model["outcome"]]
        is_count = (counts >= 0) & (counts <= MAX_COUNT) & (counts == np.floor(counts))
        table.require(model["outcome"], is_count, f"is no whole number from 0 to {MAX_COUNT:g}, as `poisson` needs")
    if model["family"] != "gaussian" and (name := model["offset"]):
        problem = f"is over {MAX_LOG_OFFSET} in size. An offset is a logarithm, such as that of the time at risk"
        table.require(name, np.abs(table.numbers[name]) <= MAX_LOG_OFFSET, problem)
    return table.rows


def sum_columns(table: Table, model: GlmModel) -> dict[str, Any]:
    sums: dict[str, Any] = {"columns": np.array([values.sum() for values in _columns(table, model)])}
    if model["family"] != "gaussian":
        offset = _offset(table, model)
        sums["offset"] = (np.exp(offset) if model["family"] == "poisson" else offset).sum()
    return sums


def spread_columns(table: Table, model: GlmModel) -> dict[str, Floats]:
    pairs = zip(_columns(table, model), model["means"], strict=True)
    return {"roots": np.array([np.linalg.norm(values - mean) for values, mean in pairs])}


def glm_share(table: Table, value: tuple[GlmModel, Floats]) -> dict[str, Any]:
    model, point = value
    return fit.scaled_share(_likelihood(table, model).derivatives, point, np.append(1.0, model["scales"][:-1]))


def glm_dominance(table: Table, value: tuple[tuple[GlmModel, Floats], Any]) -> dict[str, Any]:
    (model, point), step = value
    scales = np.append(1.0, model["scales"])
    if model["family"] == "gaussian":
        scales[-1] = 1.0  # its outcome is scaled already
    return dominance_share(_likelihood(table, model).weighted_rows(point / scales[:-1]), scales, step)


def _likelihood(table: Table, model: GlmModel) -> GlmLikelihood:
    means, scales = model["means"], model["scales"]
    if GlmLikelihood not in table.cache:
        columns = fit.matrix_of(table, model["terms"])
        columns -= means[:-1, None]
        outcome, offset = _outcome(table, model), _offset(table, model)
        if model["family"] == "gaussian":
            outcome, offset = (outcome - means[-1]) / scales[-1], np.zeros(table.rows)
        table.cache[GlmLikelihood] = GlmLikelihood(model["family"], columns, outcome, offset)
    likelihood: GlmLikelihood = table.cache[GlmLikelihood]
    return likelihood


def _columns(table: Table, model: GlmModel) -> Iterator[Floats]:
    yield from (fit.values_of(table, term) for term in model["terms"])
    yield _outcome(table, model)


def _outcome(table: Table, model: GlmModel) -> Floats:
    outcome = table.numbers[model["outcome"]]
    return outcome - _offset(table, model) if model["family"] == "gaussian" else outcome


def _offset(table: Table, model: GlmModel) -> Floats:
    return table.numbers[model["offset"]] if model["offset"] else np.zeros(table.rows)


# At each site, in the job process.


class GlmClient(fit.RegressionClient):
    """Fits the model on centred and scaled columns, so that their units do not matter."""

    settings: "Glm"

    async def analyse(self) -> dict[str, Any]:
        settings = self.settings
        outcome, terms = settings.outcome_variable().name, self.terms()
        model = GlmModel(family=settings.family, outcome=outcome, offset=settings.offset, terms=terms)
        own_rows = await self.compute(check_ranges, model)
        await self.require_rows_for(len(terms) + 1, own_rows, self.rows, "complete rows")
        await require_large_cells(self, settings.predictors, outcome, is_event=False)
        await self.require_all_levels()

        sums = await self.total("sums", sum_columns, model)
        model["means"] = sums["columns"] / self.rows
        roots = (await self.total("spreads", spread_columns, model))["roots"]
        model["scales"] = fit.scales_of(roots, self.rows)
        self._require_variation(model, roots)

        start = np.zeros(len(terms) + 1)
        if settings.family != "gaussian":
            start[0] = self._first_intercept(float(sums["columns"][-1]), float(sums["offset"]), len(start))
        columns = [None, *(name for name, _ in terms)]
        maximum = await self.find_maximum(glm_share, model, start, columns)
        output = self._output(model, maximum)  # first, since the residuals of an exact fit have no shares
        await require_no_dominant_rows(self, glm_dominance, (model, maximum.point), columns, outcome)
        return output

    def _require_variation(self, model: GlmModel, roots: Floats) -> None:
        *is_constant, is_outcome_constant = roots / math.sqrt(self.rows) <= _CONSTANT * np.abs(model["means"])
        # Equal counts still tell of rates, unless they are 0.
        if is_outcome_constant and not (model["family"] == "poisson" and model["means"][-1]):
            raise Refusal(
                f"the outcome {model['outcome']!r} is the same in all complete rows, so nothing can be fitted"
            )
        if names := fit.quoted(name for (name, _), flag in zip(model["terms"], is_constant, strict=True) if flag):
            raise Refusal(f"a predictor that is constant in the complete rows has no effect to find. Leave out {names}")

    def _first_intercept(self, events: float, offsets: float, parameters: int) -> float:
        """The intercept of the model without predictors, or near it. Refuses too few events for the `parameters`."""
        is_poisson = self.settings.family == "poisson"
        if (events if is_poisson else min(events, self.rows - events)) < fit.ROWS_PER_PARAMETER * parameters:
            raise fit.too_many_parameters(parameters, "events" if is_poisson else "rows with each of the two outcomes")
        return _log(events / offsets) if is_poisson else _log(events / (self.rows - events)) - offsets / self.rows

    def _output(self, model: GlmModel, maximum: Maximum) -> dict[str, Any]:
        """Undo the centring and scaling."""
        means, scales = model["means"], model["scales"]
        back = np.diag(np.append(1.0, 1 / scales[:-1]))
        back[0, 1:] = -means[:-1] / scales[:-1]
        estimates = back @ maximum.point
        errors = np.sqrt((back @ maximum.covariance @ back.T).diagonal())
        deviance, freedom = maximum.deviance, None
        if model["family"] == "gaussian":
            freedom = self.rows - len(estimates)
            if deviance < _EXACT * freedom:
                problem = (
                    f"the predictors give the outcome {model['outcome']!r} exactly, so there are no standard errors"
                )
                raise Refusal(f"{problem}. Leave out those that it was computed from")
            estimates *= scales[-1]
            estimates[0] += means[-1]
            errors *= scales[-1] * math.sqrt(deviance / freedom)
            deviance *= float(scales[-1]) ** 2
        names = [INTERCEPT, *self.names_of(model["terms"])]
        return {
            "family": model["family"],
            "outcome": fit.name_of(self.settings.outcome),
            "offset": model["offset"],
            "rows": self.rows,
            "dropped": self.dropped,
            "deviance": deviance,
            "coefficients": fit.coefficient_table(names, estimates, errors, freedom),
            "reference": self.reference_levels(),
        }


def _log(number: float) -> float:
    """The same bits on every machine, which `math.log` does not promise."""
    return float(Decimal(number).ln(Context(prec=20)))


class Glm(fit.Regression):
    """A generalized linear model of the pooled rows, with an intercept and the family's canonical link."""

    client = GlmClient
    kind = "glm"
    functions = (check_ranges, sum_columns, spread_columns, glm_share, glm_dominance, fit.count_levels, *CELL_FUNCTIONS)

    outcome: Indicator
    family: Literal["gaussian", "binomial", "poisson"] = "gaussian"
    offset: str | None = None

    def outcome_variable(self) -> Variable:
        if isinstance(self.outcome, str) and self.family != "binomial":
            return Variable(self.outcome, ColumnKind.NUMBERS)
        return Variable.indicator(self.outcome)

    def variables(self) -> list[Variable]:
        offsets = [] if self.offset is None else [Variable(self.offset, ColumnKind.NUMBERS)]
        return [self.outcome_variable(), *map(Variable, self.predictors), *offsets]

    def check(self) -> Iterator[tuple[str, str]]:
        yield from super().check()
        if not isinstance(self.outcome, str) and self.family != "binomial":
            yield "outcome", "an outcome that names a level needs family: binomial."
        if INTERCEPT in self.predictors:
            yield "predictors", f"every model has an intercept, and no column can take its name {INTERCEPT!r}."
