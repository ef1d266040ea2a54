"""A site's rows, as a study's functions get them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ccwf
from ccwf.errors import shareable

from .variables import Schema

MISSING = -1
UNLISTED = -2
"""The code of a level that no site has offered, and whose name therefore stays at its site."""


@dataclass(frozen=True)
class Table:
    """The rows of one site that a study uses, under the agreed schema. The arrays are read-only."""

    schema: Schema
    numbers: Mapping[str, NDArray[np.float64]]
    """NaN stands for a missing value."""
    codes: Mapping[str, NDArray[np.int64]]
    """Positions in the column's levels, or MISSING or UNLISTED."""
    row_numbers: NDArray[np.int64]
    """As a spreadsheet shows them."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """Anything that is slow to make. It may be empty at any call."""

    @property
    def rows(self) -> int:
        return len(self.row_numbers)

    def require(self, column: str, is_fine: NDArray[np.bool_], problem: str) -> None:
        """Fail with the first row that is not fine. The error leaves the site, so `problem` must quote no cell."""
        if not is_fine.all():
            raise row_fault(column, int(self.row_numbers[is_fine.argmin()]), problem)


def row_fault(name: str, row: int, problem: str) -> ccwf.Error:
    """The row's number stays at the site, or jobs that differ in their arguments could find that row's values."""

    def text(where: str) -> str:
        return f"its table: column {name!r}, {where}, {problem.removesuffix('.')}."

    return shareable(ccwf.Error(text(f"row {row}")), text("in a row"))
