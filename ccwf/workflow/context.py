"""What a job's functions are given, and what they return."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..errors import Error, shareable
from ..tables.shapes import TableShape
from ..tables.site import INVENTED, Columns, SiteTables
from .metrics import as_step, checked_name, flatten
from .site_files import path_to_write

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """The facts about recoveries that an executor of scripts needs, since a script's variables do not roll back."""

    attempt: int = 0
    """How often the job has been resumed."""
    strict: bool = True
    """Whether the workflow needs all of its sites, as it does without `min_clients`."""
    stateless: bool = False
    """The job's `stateless`."""
    repeats_training: bool = False
    """Whether this task follows training in this process that the job has thrown away."""
    unrecorded_past: bool = False
    """Whether earlier rounds may have run under release 0.1.0, which kept no record of scripts."""


@dataclass(kw_only=True)
class Context:
    """The `ctx` that a job's functions are given: where and when a task runs, and the site's data and state.

    Every field has a default, so that a test can build a context with no engine.
    """

    site: str = "site-1"
    sites: tuple[str, ...] = ("site-1",)
    workflow: str = ""
    """The name of the workflow that the task belongs to."""
    round: int = 0
    total_rounds: int = 1
    """The workflow's `num_rounds`."""
    job_id: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    """The job's params, with the workflow's own laid over them."""
    data: Path | None = None
    workdir: Path = field(default_factory=Path.cwd)
    seed: int = 0
    """Differs for each workflow, round and site, and is the same in every run with the same `job_seed`."""
    job_seed: int = 0
    """The job's `seed`: the same in all tasks, for choices such as a train and test split."""
    state: dict[str, Any] = field(default_factory=dict)
    """Plain values and arrays that last from task to task."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """Anything that is slow to make. It may be empty at any task."""
    results: Mapping[str, Any] = field(default_factory=dict)
    """The outputs of the earlier workflows, by their names. Each task gets its own copy."""
    _sink: Callable[[str, float, int | None], None] | None = field(default=None, repr=False)
    """Takes each number that `log` is given, with its name and step."""
    _warn: Callable[[str], None] = field(default=lambda message: None, repr=False)
    """Adds to the job's `warnings`, for the engine and its executors. The text leaves the site: quote no data."""
    _shares_logs: bool = field(default=False, repr=False)
    """Whether a warning may have the whole text of an error, as in a simulation."""
    _recovery: Recovery = field(default=Recovery(), repr=False)
    _compares_sites_models: bool = field(default=False, repr=False)
    """Whether the workflow scores the sites' own models."""
    _stage: int = field(default=0, repr=False)
    """Changes where a workflow that trains alone begins or ends. A script's run lasts for one stage at most."""
    _node_config: dict[str, bool | int | float | str] = field(default_factory=dict, repr=False)
    """The `node_config` of the site's settings. It never leaves the site."""
    _tables: SiteTables = field(default_factory=SiteTables, repr=False)
    _in_private_sum: bool = field(default=False, repr=False)
    _patient_column: str | None = field(default=None, repr=False)
    """The `patient` of the site's privacy policy. It is empty if that says that each row is a patient."""
    _protects_rows: bool = field(default=False, repr=False)
    """Whether the unit of the job's privacy is the row."""
    _on_table: Callable[[TableShape], None] = field(default=lambda shape: None, repr=False)
    """Has the server compare a table with those of the other sites."""

    def table(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        columns: Columns | None = None,
        complete: bool = False,
        settings: Mapping[str, object] | None = None,
        invent: "Callable[[], DataFrame] | None" = None,
        study: bool = False,
        patient: str | None = None,
    ) -> "DataFrame":
        """Read a CSV or Parquet file, by default the job's `table`. Text may hold `{data}` and `{site}`.

        `columns` picks columns by name: a list, or a dict that gives each as `float`, `str` or a list of levels.
        The job fails if what `columns` leaves open, such as the order, differs between sites.
        `complete` refuses a missing value. `settings` describe a format that the job prescribes, such as `header`.
        `invent` stands in for the file in a simulation that was given no data.
        `study` is for a workflow whose sites agree on the columns among themselves, so the server compares nothing.
        Each column is then floats or a Categorical, the index has the rows' numbers, and the key `...` of `columns`
        stands for all others. `attrs` has the `digest` of the file and its settings, and the columns' `places`.

        In the function of a `private_sum`, the index has the patients' ids. They are taken out of the column that the
        site's policy names, or else of the column `patient`. A job whose unit is the row needs neither.
        `columns` must give each column's kind there, and a cell that is not of it is missing: an error would tell of
        one patient.
        """
        if self._in_private_sum:
            self._check_private_table(columns, complete or study, patient)
        file = self._tables.locate(path, self.site, self.data)
        frame = self._read_table(file, columns, complete, settings, invent, study)
        if not self._in_private_sum and patient is None:
            return frame
        from ..tables.patients import indexed_by_patient

        column = patient if self._patient_column is None else self._patient_column
        return indexed_by_patient(frame, file, column or None, settings or {}, self._tables)

    def _check_private_table(self, columns: Columns | None, may_refuse_cells: bool, patient: str | None) -> None:
        where = "in the function of a private_sum, ctx.table"
        if not isinstance(columns, Mapping) or any(kind is None for kind in columns.values()):
            raise Error(
                f"{where} needs each column's kind, as in columns={{'age': float, 'sex': ['f', 'm']}}. "
                "Otherwise one patient's cell could change how the others are read"
            )
        if may_refuse_cells:
            raise Error(f"{where} takes neither complete nor study, since one cell would fail the job. Use .dropna()")
        if self._protects_rows and patient:
            raise Error(f"{where} takes no `patient` if the workflow has `unit: row`")
        if not (self._protects_rows or patient) and self._patient_column is None:
            raise Error(
                f"{where} must know whose each row is. Name the column of ids, as in patient='mrn', "
                "or give the workflow `unit: row` to protect single rows only"
            )

    def _read_table(
        self,
        file: Path | None,
        columns: Columns | None,
        complete: bool,
        settings: Mapping[str, object] | None,
        invent: "Callable[[], DataFrame] | None",
        study: bool,
    ) -> "DataFrame":
        if file is not None:
            from ..tables.reader import read_for_study, read_table

            if study:
                return read_for_study(file, columns, complete, settings or {}, self._tables)
            frame, shapes = read_table(file, columns, complete, settings or {}, self._tables, self._in_private_sum)
            if shapes:
                self._on_table(TableShape.of(self.site, shapes, with_names=self._shares_logs))
            return frame
        if self.site == "server":  # no site has this name, and the server cannot tell whether the sites have data
            raise Error("the job reads a table at the server, which has no data")
        if invent is None or self._tables.deployed:
            raise self._tables.no_data("the job reads a table under {data}")
        self._warn(INVENTED)
        return invent()

    def output(self, name: str | os.PathLike[str]) -> Path:
        """A path for a file of this site's, such as `plots/roc.png`. The folders that lead to it are made.

        `download_job --files` fetches it, if the site's policy has `outputs: true`.
        """
        if self.site == "server":
            raise Error("the job calls ctx.output at the server, and only sites hand over files")
        return path_to_write(self.workdir, name)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Record a number in the job's result, or each number of a list, dict or array. This counts as progress."""
        if not isinstance(name, str):
            raise shareable(TypeError(f"ctx.log takes a name and a number, but the name is a {type(name).__name__}"))
        numbers, faults = flatten({checked_name(name): value})
        if faults:
            raise shareable(TypeError(f"ctx.log takes a name and a number, but {name!r} {faults.popitem()[1]}"))
        if step is not None and (step := as_step(step)) is None:
            raise shareable(TypeError(f"ctx.log takes a whole number as the step of {name!r}"))
        if self._sink is not None:
            for flat_name, number in numbers.items():
                self._sink(flat_name, float(number), step)


class _NoCount(int):
    """The type of `Result.examples` by default. Its value is 1, but the engine can tell that no count was given."""


NO_COUNT = _NoCount(1)


class RoundedUp(int):
    """A script's fractional count of steps, rounded up to serve as `Result.examples`. `by` is the amount added."""

    by: float

    def __new__(cls, count: float) -> Self:
        rounded = super().__new__(cls, math.ceil(count))
        rounded.by = rounded - count
        return rounded


@dataclass(kw_only=True)
class Result:
    """What `train` returns, and without `weights`, what `evaluate` returns."""

    weights: Any = None
    """A dict of arrays or tensors by name, a list of them in the model's order, or a module."""
    examples: int = NO_COUNT
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, or lists, dicts and small arrays of them, which are recorded as `name/key`.

    Each is averaged over the sites by `examples`, unless it is a `Sum`, a `Mean` or an `AUC`.
    """
    difference: bool = False
    """`weights` are to be added to those that the task was given."""
    scores_input: bool = False
    """`metrics` score the model that `train` was given. Without `evaluate`, they are the round before's scores."""


def derive_seed(seed: int, *parts: object) -> int:
    """Derive a seed from `seed` and `parts`. It has 31 bits, which every library accepts."""
    return int.from_bytes(hashlib.sha256(repr((seed, *parts)).encode()).digest()[:4]) >> 1
