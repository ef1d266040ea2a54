"""What `glm` and `cox` share: a model's terms, its limits, the search for the maximum, and the coefficients' table."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..study import Refusal, Study, StudyClient
from ..table import Table
from ..variables import Indicator, Variable
from .newton import MAX_POINTS, CollinearColumns, Derivatives, Floats, Maximum, NoMaximum, Separation, maximize

Term: TypeAlias = tuple[str, int | None]
"""One column of a model's matrix: a column of numbers, or the 0/1 column for the level with that code."""

MAX_PARAMETERS = 200
ROWS_PER_PARAMETER = 3  # with fewer, the sums come near to giving the rows back
MAX_NUMBER = 1e25  # so that the total of a column fits into a sum


class Regression(Study):
    """The arguments that `glm` and `cox` have in common."""

    complete_rows = True

    predictors: list[str]

    def check(self) -> Iterator[tuple[str, str]]:
        yield from super().check()
        if len(self.predictors) > MAX_PARAMETERS:
            yield "predictors", f"predictors may name at most {MAX_PARAMETERS} columns."


class RegressionClient(StudyClient):
    """The steps that `glm` and `cox` have in common."""

    settings: Regression

    def terms(self) -> list[Term]:
        """The predictors' columns in the model's matrix. The first level of each is the reference, and has none."""
        terms: list[Term] = []
        for name in self.settings.predictors:
            if name not in self.schema.levels:
                terms.append((name, None))
            elif (count := len(self.schema.levels[name])) > 1:
                terms += [(name, code) for code in range(1, count)]
            else:
                raise Refusal(f"{name!r} has only one level, so its effect cannot be estimated. Leave it out")
        return terms

    async def require_rows_for(self, parameters: int, own_count: int, total: int, unit: str) -> None:
        """Refuse a model that is too large for the `total` of rows or events, or unless secure for a site's own."""
        if parameters > MAX_PARAMETERS:
            raise Refusal(f"the model has {parameters} parameters, and at most {MAX_PARAMETERS} are allowed")
        if total < ROWS_PER_PARAMETER * parameters:
            raise too_many_parameters(parameters, unit)
        if not self.settings.secure:
            short = await self.sum(("too few", unit), {"sites": 0 < own_count < ROWS_PER_PARAMETER * parameters})
            if short["sites"]:
                raise too_many_parameters(parameters, f"{unit} at each site that has any, since the job is not secure")

    async def require_all_levels(self) -> None:
        """Refuse a level that no row has, which is a column of zeros or leaves the others without a reference."""
        if not self.schema.levels:
            return
        counts = await self.total("rows of levels", count_levels)
        for place, (name, levels) in enumerate(self.schema.levels.items()):
            if empty := [level for level, count in zip(levels, counts[str(place)], strict=True) if not count]:
                problem = f"no complete row has the level {empty[0]!r} of {name!r}"
                raise Refusal(f"{problem}. List the column's other levels under `categorical`")

    async def find_maximum(
        self, function: Callable[..., Any], model: object, start: Floats, columns: Sequence[str | None]
    ) -> Maximum:
        """`function` gives a site's share for `(model, point)`. `columns` names the table's column of each term."""
        numbers = itertools.count()
        upper = np.triu_indices(len(start))

        async def derivatives_at(point: Floats) -> Derivatives:
            total = await self.total(("point", next(numbers)), function, (model, point))
            information = np.empty((len(start), len(start)))
            information[upper] = information.T[upper] = total["information"]
            return Derivatives(float(total["deviance"]), total["score"], information)

        try:
            return await maximize(derivatives_at, start)
        except NoMaximum as failure:
            names = quoted(name for place in failure.columns if (name := columns[place])) or "the intercept"
            raise Refusal(_explain(failure, names)) from None

    def names_of(self, terms: Iterable[Term]) -> list[str]:
        return [name if code is None else f"{name}[{self.schema.levels[name][code]}]" for name, code in terms]

    def reference_levels(self) -> dict[str, str]:
        return {name: self.schema.levels[name][0] for name in self.settings.predictors if name in self.schema.levels}


def _explain(failure: NoMaximum, names: str) -> str:
    if isinstance(failure, CollinearColumns):
        return f"the predictors {names} are collinear: one follows from the others, or nearly. Leave one of them out"
    if isinstance(failure, Separation):
        return (
            f"the outcome is separated by {names}: the likelihood keeps growing as a coefficient goes to infinity, "
            "as when a level has no events. Leave a column out, or merge levels in the tables"
        )
    return f"the fit did not converge in {MAX_POINTS} steps. Look for extreme values in {names}, or leave a column out"


def too_many_parameters(parameters: int, unit: str) -> Refusal:
    needs = (
        f"a model with {parameters} parameter{'s' * (parameters > 1)} needs {ROWS_PER_PARAMETER * parameters} {unit}"
    )
    return Refusal(f"{needs}, or its sums could show single rows. Use fewer predictors or levels")


def quoted(names: Iterable[str]) -> str:
    return ", ".join(repr(name) for name in dict.fromkeys(names))


def name_of(indicator: Indicator) -> str:
    """Name an outcome as a coefficient is named: `status`, or `status[dead]`."""
    name = Variable.indicator(indicator).name
    return name if isinstance(indicator, str) else f"{name}[{indicator[name]}]"


def scales_of(roots: Floats, rows: int) -> Floats:
    """For each column a power of two near its standard deviation, by which it is divided without any rounding.

    `roots` is the total of the sites' roots of their sums of squares. Squares might be out of a sum's range.
    """
    return np.array([math.ldexp(0.5, math.frexp(root / math.sqrt(rows))[1]) for root in roots])


def coefficient_table(
    names: Sequence[str], estimates: Floats, errors: Floats, freedom: int | None = None
) -> dict[str, dict[str, float]]:
    """Wald's tests and 95% intervals: by Student's t with these degrees of `freedom`, or else by the normal law."""
    from scipy import special

    distances = np.abs(estimates / errors)
    tails = special.ndtr(-distances) if freedom is None else special.stdtr(freedom, -distances)
    margins = errors * (special.ndtri(0.975) if freedom is None else special.stdtrit(freedom, 0.975))
    rows = np.column_stack([estimates, errors, 2 * tails, estimates - margins, estimates + margins]).tolist()
    keys = ("estimate", "std_error", "p", "low", "high")
    return {name: dict(zip(keys, row, strict=True)) for name, row in zip(names, rows, strict=True)}


# At each site, in the executor's process.


def require_ordinary_numbers(table: Table) -> None:
    for name, values in table.numbers.items():
        table.require(name, np.abs(values) < MAX_NUMBER, f"is {MAX_NUMBER:g} or more in size. Use a larger unit")


def count_levels(table: Table, _: None) -> dict[str, Any]:
    levels = enumerate(table.schema.levels.items())
    return {str(place): np.bincount(table.codes[name], minlength=len(names)) for place, (name, names) in levels}


def values_of(table: Table, term: Term) -> Floats:
    name, code = term
    return table.numbers[name] if code is None else (table.codes[name] == code).astype(np.float64)


def matrix_of(table: Table, terms: Sequence[Term]) -> Floats:
    """A new array with a row for each term."""
    return np.array([values_of(table, term) for term in terms]).reshape(len(terms), table.rows)


def scaled_share(derivatives_at: Callable[[Floats], Derivatives], point: Floats, scales: Floats) -> dict[str, Any]:
    """A site's input to the sum at `point`, for columns that are divided by `scales`."""
    deviance, score, information = derivatives_at(point / scales)
    information = information / np.multiply.outer(scales, scales)
    return {"deviance": deviance, "score": score / scales, "information": information[np.triu_indices(len(point))]}
