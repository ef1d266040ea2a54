"""Studies in a federation in memory, and a small one that shows what the base gives to all."""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from ccwf.controllers.studies.floor import shown
from ccwf.controllers.studies.study import Study, StudyClient
from ccwf.controllers.studies.variables import ColumnKind, Indicator, Variable
from ccwf.storage.stored_outputs import read_output
from tests.support import federation


def tally(table, value):
    sums = {name: np.nansum(numbers) for name, numbers in table.numbers.items()}
    levels = table.schema.levels
    return sums | {name: np.bincount(codes + 2, minlength=len(levels[name]) + 2) for name, codes in table.codes.items()}


class TallyClient(StudyClient):
    async def analyse(self):
        own = await self.compute(tally)
        columns = {}
        for name in self.schema.columns:
            if name in self.schema.levels:
                counts = shown(await self.count(("levels", name), own[name]))
                columns[name] = dict(zip(("unlisted", "missing", *self.schema.levels[name]), counts, strict=True))
            else:
                columns[name] = float((await self.sum(("sum", name), {"sum": own[name]}))["sum"])
        return {"rows": self.rows, "dropped": self.dropped, "columns": columns}


class Tally(Study):
    """The sum of each column of numbers, and the counts of each other's levels."""

    client = TallyClient
    kind = "tally"
    functions = (tally,)

    columns: list[str] | None = None
    by: str | None = None
    event: Indicator | None = None

    def variables(self):
        by = [Variable(self.by, ColumnKind.LEVELS)] if self.by else []
        event = [] if self.event is None else [Variable.indicator(self.event)]
        return [*map(Variable, self.columns or ()), *by, *event]

    def reads_all_columns(self):
        return self.columns is None


class CompleteTally(Tally):
    complete_rows = True


def run_studies(tables, *controllers, secure=True, story=None, **options):
    """`tables` has each site's CSV, as text or as a DataFrame. The outcome has `outputs`, one for each that has one.

    A `story` finds the files in `federation.tables`.
    """
    outputs = []

    async def with_outputs(running):
        running.tables = Path(folder)
        if story:
            await story(running)
        await running.until(lambda: running.over)
        stored = sorted((running.directory / next(iter(tables))).glob("outputs/.stored/*.ccwf"))
        outputs.extend(read_output(path, writable=True).value for path in stored)

    with tempfile.TemporaryDirectory(dir=federation.SCRATCH) as folder:
        for site, table in tables.items():
            Path(folder, f"{site}.csv").write_text(table if isinstance(table, str) else table.to_csv(index=False))
        with patch.object(federation, "LoadedJob", partial(federation.LoadedJob, table=f"{folder}/{{site}}.csv")):
            outcome = federation.run_job(
                *controllers, sites=tuple(tables), secure=secure, story=with_outputs, **options
            )
    outcome.outputs = outputs
    return outcome
