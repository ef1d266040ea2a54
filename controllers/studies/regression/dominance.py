"""The rule that no result of a fit rests on a few rows, as with an extreme value or two near copies of a column.

A coefficient is a weighted sum of the rows' outcomes, so each row has a share in its variance. Each also has a share in
the residuals' sum of squares, and a leverage, which is its greatest share in any combination of the coefficients.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..study import Refusal, StudyClient
from .fit import quoted
from .newton import Floats

Blocks: TypeAlias = Iterable[tuple[Floats, Floats]]
"""A site's rows, some at a time: the model's columns times the roots of the rows' weights, and the residuals."""

MAX_SHARE = 0.9
_PARTS_PER_ROW = (
    4  # a share leaves its site only as a whole number of parts, of which there are this many times the floor
)


async def require_no_dominant_rows(
    client: StudyClient, function: Callable[..., Any], fitted: object, columns: Sequence[str | None], outcome: str
) -> None:
    """Raise a Refusal if fewer rows than the floor have nearly all of a result.

    `function` takes `(fitted, step)` and calls `dominance_share`. `columns` names the table's column of each term.
    """
    if client.floor == 1:
        return
    parts = _PARTS_PER_ROW * client.floor
    squares = await client.total("squares of the fit", function, (fitted, None))
    found = await client.total("large shares", function, (fitted, {**squares, "parts": parts}))
    *coefficients, residuals = (found["rows"] < client.floor) & (found["parts"] >= MAX_SHARE * parts)
    few = f"fewer than {client.floor} rows (min_cell), and would show them"
    remedy = "Correct or cap extreme values in the tables, or take logarithms"
    if names := quoted(name for name, is_dominated in zip(columns, coefficients, strict=True) if is_dominated and name):
        raise Refusal(f"the effect of {names} rests on {few}. {remedy}. Of columns that are nearly copies, keep one")
    if any(coefficients) or found["leverage"]:
        raise Refusal(f"a combination of the coefficients rests on {few}. {remedy}, or use fewer predictors")
    if residuals:
        raise Refusal(f"what the model leaves unexplained of {outcome!r} rests on {few}. {remedy}")


# At each site, in the executor's process.


def dominance_share(blocks: Blocks, scales: Floats, step: dict[str, Any] | None) -> dict[str, Any]:
    """A site's input to the first sum, or, given that sum's totals as `step`, to the second.

    `scales` has the spreads of the columns, and last that of the residuals.
    """
    return _sum_squares(blocks, scales) if step is None else _count_large_shares(blocks, scales, **step)


def _sum_squares(blocks: Blocks, scales: Floats) -> dict[str, Any]:
    products, squares = np.zeros((len(scales) - 1,) * 2), 0.0
    for columns, residuals in blocks:
        products += columns @ columns.T
        squares += float(np.square(residuals / scales[-1]).sum())
    return {"products": products / np.multiply.outer(scales[:-1], scales[:-1]), "squares": squares}


def _count_large_shares(blocks: Blocks, scales: Floats, products: Floats, squares: float, parts: int) -> dict[str, Any]:
    """For each coefficient and last for the residuals: the rows with a share of a part or more, and their parts."""
    covariance = np.linalg.inv(products)
    rows, their_parts, has_leverage = np.zeros(len(scales), np.int64), np.zeros(len(scales), np.int64), False
    for columns, residuals in blocks:
        columns = columns / scales[:-1, None]
        effects = covariance @ columns
        leverages = np.einsum("ij,ij->j", effects, columns)
        has_leverage |= bool((leverages >= MAX_SHARE).any())
        unexplained = np.square(residuals / scales[-1]) / (squares or np.inf)
        may_be_large = np.maximum(leverages, unexplained) * parts >= 1
        shares = np.vstack([effects[:, may_be_large] ** 2 / covariance.diagonal()[:, None], unexplained[may_be_large]])
        is_large = shares * parts >= 1
        rows += is_large.sum(axis=1)
        their_parts += (np.minimum(shares, 1) * parts * is_large).round().astype(np.int64).sum(axis=1)
    return {"rows": rows, "parts": their_parts, "leverage": has_leverage}
