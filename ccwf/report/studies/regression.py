"""The output of `glm` or `cox` as a table with a forest plot."""

import math
from typing import Literal

from msgspec import Struct

from ..text import counted
from .exhibits import Exhibits, ForestLine, PaperRow, PaperTable, Value
from .wording import left_out, p_value, rounded

_INTERCEPT = "Intercept"
_MODELS = {
    "gaussian": ("Linear regression", ""),
    "binomial": ("Logistic regression", "odds ratio"),
    "poisson": ("Poisson regression", "rate ratio"),
    "cox": ("Cox regression", "hazard ratio"),
}
"""Each family's name, and what the exponential of its coefficients is called."""


class ShownTerm(Struct):
    """One term of a model, on the linear scale, with its 95% confidence interval."""

    estimate: float
    std_error: float
    low: float
    high: float
    p: float


class FitOutput(Struct, kw_only=True):
    """What the report reads of the output of `glm` or `cox`."""

    family: Literal["gaussian", "binomial", "poisson", "cox"]
    rows: int
    dropped: int | None
    coefficients: dict[str, ShownTerm]
    reference: dict[str, str] = {}
    outcome: str = ""
    offset: str | None = None
    deviance: float | None = None
    time: str = ""
    event: str = ""
    events: int | None = None


def fit_exhibits(fit: FitOutput) -> Exhibits:
    ratio = _MODELS[fit.family][1]
    measure = ratio or "coefficient"
    note = "Each term is adjusted for the others. That of a number is for one unit more."
    if ratio:
        note += " The axis is logarithmic." + " The intercept is in the CSV file." * (_INTERCEPT in fit.coefficients)
    table = PaperTable(f"{measure.capitalize()}s", ["", f"{measure} (95% CI)", "p"], _rows(fit), note, bool(ratio))
    return Exhibits(_headline(fit), [table], {"coefficients.csv": _csv_rows(fit)})


def _headline(fit: FitOutput) -> str:
    model = _MODELS[fit.family][0]
    if fit.family == "cox":
        text = f"{model} of {fit.time} until {fit.event}, stratified by site, on {counted(fit.rows, 'row')}"
        text += "." if fit.events is None else f" with {counted(fit.events, 'event')}."
    else:
        offset = f", with the offset {fit.offset}," if fit.offset else ""
        text = f"{model} of {fit.outcome}{offset} on {counted(fit.rows, 'row')}, with a deviance of "
        text += f"{rounded(fit.deviance)}."
    return text + left_out(fit.dropped)


def _rows(fit: FitOutput) -> list[PaperRow]:
    """A row for each term. A column's levels stand below its name and its reference level."""
    of_ratios = bool(_MODELS[fit.family][1])
    rows = []
    headed = set()
    for name, term in fit.coefficients.items():
        if name == _INTERCEPT and of_ratios and len(fit.coefficients) > 1:
            continue  # its exponential is no ratio
        cells = [_estimate(term, of_ratios), p_value(term.p)]
        interval = None if name == _INTERCEPT else ForestLine(term.estimate, term.low, term.high)
        column = max((each for each in fit.reference if name.startswith(f"{each}[")), key=len, default=None)
        if column is None or not name.endswith("]"):
            rows.append(PaperRow(name, cells, interval=interval))
            continue
        if column not in headed:
            headed.add(column)
            rows += [PaperRow(column), PaperRow(fit.reference[column], ["reference"], indented=True)]
        rows.append(PaperRow(name[len(column) + 1 : -1], cells, indented=True, interval=interval))
    return rows


def _estimate(term: ShownTerm, of_ratios: bool) -> str:
    """The estimate and its interval, with enough decimals to tell them apart."""
    values = [term.estimate, term.low, term.high]
    if of_ratios:
        values = [_exp(value) for value in values]
        width = values[2] - values[1]
        texts = [rounded(value, min(10 * value, max(value, 1), 100 * width)) for value in values]
    else:
        texts = [rounded(value, term.high - term.low) for value in values]
    return "{} ({} to {})".format(*texts)


def _csv_rows(fit: FitOutput) -> list[list[Value]]:
    ratio = _MODELS[fit.family][1].replace(" ", "_")
    ratio_head = [ratio, f"{ratio}_low", f"{ratio}_high"] if ratio else []
    rows: list[list[Value]] = [["term", "estimate", "std_error", "low", "high", "p", *ratio_head]]
    for name, term in fit.coefficients.items():
        ratios = [None if name == _INTERCEPT else _exp(value) for value in (term.estimate, term.low, term.high)]
        rows.append([name, term.estimate, term.std_error, term.low, term.high, term.p, *ratios[: len(ratio_head)]])
    return rows


def _exp(value: float) -> float:
    try:
        return math.exp(value)
    except OverflowError:  # as for a column in very small units
        return math.inf
