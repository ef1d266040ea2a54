"""Whose each row of a table is, for the function of a `private_sum`."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from .cells import name_key
from .reader import read_table
from .site import SiteTables


def indexed_by_patient(
    frame: pd.DataFrame, file: Path | None, column: str | None, of_job: Mapping[str, object], site: SiteTables
) -> pd.DataFrame:
    """Make the patients' ids the index of the `frame` that was read from `file`, in place of their `column`.

    Without a column each row is a patient, whose id is not that of any row in another file.
    """
    if file is None or column is None:
        first = zlib.crc32(bytes(file.resolve()) if file else b"") << 31
        return frame.set_axis(pd.RangeIndex(first, first + len(frame), name="patient"))
    ids, _ = read_table(file, {column: str}, False, of_job, site, cell_by_cell=True)
    others = [name for name in frame.columns if name_key(name) != name_key(column)]
    return frame[others].set_axis(pd.Index(ids[column], name="patient"))
