"""The base of all studies: the steps from each site's table to one committed output."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

import ccwf

from . import site_part
from .agreement import NONE_SHARED, TOO_MANY, agreed_levels
from .floor import WITHHELD, Counts, Mask, hidden_among_totals, hidden_so_far, is_small, shown, with_cover
from .site_part import CHANGED, NUMBERS, TEXT, Wanted
from .table import Table, row_fault
from .variables import (
    MAX_COLUMNS,
    MAX_NAMED_LEVELS,
    ColumnKind,
    Level,
    Schema,
    Variable,
    column_key,
    first_shared,
    in_order,
    level_key,
    spellings_of,
)

Label: TypeAlias = str | int | tuple[str | int, ...]
SiteFunction: TypeAlias = Callable[[Table, Any], Any]
_PATIENCE = 60.0  # seconds


class Refusal(ccwf.Error):
    """A fault that all sites find alike, from totals. One of them reports it, so that the job's error never varies."""


class StudyClient(ccwf.ClientSideController):
    """The half of a study that runs at each site. A subclass writes `analyse`.

    A study is one round. After a fault it starts again, and the engine repeats each sum from the inputs that have left.
    """

    settings: Study
    floor: int
    """The strictest `min_cell` of all sites."""
    schema: Schema
    rows: int
    """How many rows the study uses, at all sites together."""
    dropped: int | None
    """How many rows it leaves out for a missing value. None if that is withheld."""

    _withheld: list[dict[str, str]]
    _table: dict[str, Any]  # what the executor's process needs to build this site's `Table`

    async def analyse(self) -> dict[str, Any]:
        """Return the study's output. Every site runs this, and makes the same sums in the same order."""
        raise NotImplementedError

    async def run(self) -> None:
        self._withheld = []
        try:
            await self._prepare()
            found = await self.analyse()
        except Refusal:
            if self.site != self._leader:
                await self._wait_for_error_of(self._leader)
            raise
        await self.call("forget", None, self.rounds[0])
        if self.site == self._leader:
            about = {"study": self.settings.kind, "min_cell": self.floor, "secure": self.settings.secure}
            await self.commit(self.rounds[0], None, output=about | found | {"withheld": self._withheld}, final=True)

    async def compute(self, function: SiteFunction, value: Any = None) -> Any:
        """Run `function(table, value)` in the executor's process. Its result is this site's own, and only for sums."""
        return (await self.call(_name_of(function), {**self._table, "value": value}, self.rounds[0]))["value"]

    async def total(self, label: Label, function: SiteFunction, value: Any = None) -> dict[str, Any]:
        """The sum over all sites of the arrays that `function` returns."""
        return await self.sum(label, await self.compute(function, value))

    async def too_small(self, label: Label, counts: ArrayLike) -> Mask:
        """Which cells are under the floor, given this site's count in each. Ask before summing anything over them.

        In a secure job that goes by the totals. In another it goes by each site's counts, which do not leave it.
        """
        own = np.asarray(counts, np.int64)
        if self.settings.secure:
            return is_small(await self._add(label, own), self.floor)
        return np.asarray(await self._add(label, is_small(own, self.floor)) > 0)

    async def count(self, label: Label, counts: ArrayLike) -> Counts:
        """The totals of this site's counts, with WITHHELD in each small cell.

        Further cells are withheld, so that no small count follows from a sum along the last axis.
        """
        own = np.atleast_1d(np.asarray(counts, np.int64))
        if self.settings.secure:
            totals = await self._add(label, own)
            hidden = hidden_among_totals(totals, self.floor)
        else:
            parts = label if isinstance(label, tuple) else (label,)
            hidden = await self.too_small((*parts, "small cells"), own)
            if hidden.any():
                order = np.broadcast_to(np.arange(own.shape[-1])[::-1], own.shape)  # the sizes are not known
                is_exposed = await self.too_small((*parts, "their cover"), hidden_so_far(own, hidden, order))
                hidden = with_cover(hidden, order, is_exposed)
            totals = await self._add(label, np.where(hidden, 0, own))
        return np.where(hidden, WITHHELD, totals).reshape(np.shape(counts))

    def withhold(self, what: str, why: str | None = None) -> None:
        """Note in the output that a value is not shown."""
        where = "" if self.settings.secure else " at a site"
        entry = {"what": what, "why": why or f"it would tell of fewer than {self.floor} rows{where} (min_cell)"}
        if entry not in self._withheld:
            self._withheld.append(entry)

    # The steps before `analyse`.

    async def _prepare(self) -> None:
        await self._agree_on_floor()
        own = await self.call("describe", self.floor, self.rounds[0])
        if not await self.pin("table", own["digest"]):
            raise ccwf.Error(CHANGED)
        await self._count_rows(own["rows"], own["dropped"])
        names = await self._agree_on_spelling(await self._agree_on_columns(own["columns"]), own["headers"])
        first_values, like_ids, offers = (
            {names[name]: fact for name, fact in own[key].items() if name in names}
            for key in ("first_values", "like_ids", "offers")
        )
        columns = list(names.values())
        holds = await self._agree_on_kinds(columns, first_values)
        columns = await self._without_ids(columns, like_ids)
        other_levels = await self._agree_on_levels(columns, holds, offers)
        self._table = {
            "digest": own["digest"],
            "columns": self.schema.columns,
            "levels": self.schema.levels,
            "other_levels": other_levels,
        }
        await self._check_levels()

    async def _agree_on_floor(self) -> None:
        self.floor = await self._agree("min_cell", max(self.min_cell, 1), lambda floors: max(floors.values()))
        if self.floor < self.min_cell:
            raise ccwf.Error(f"{self._leader} named a floor below this site's policy (min_cell: {self.min_cell})")
        if not await self.pin("min_cell", str(self.floor)):
            raise ccwf.Error("a site's policy (min_cell) has changed since the job began. Submit the job anew")

    async def _count_rows(self, rows: int, dropped: int) -> None:
        kind = "complete rows" if self.settings.complete_rows else "rows"
        sites = await self._add(("sites with rows", self.floor), rows > 0)
        if not sites:
            raise Refusal(f"no site has {kind}")
        if self.settings.secure and sites < self.min_contributors:
            raise Refusal(
                f"a secure study needs {kind} at {self.min_contributors} sites or more, or a site could subtract its "
                "own from a total and see another's. Add sites, or say secure: false"
            )
        if (total := shown(await self.count("rows", rows))) is None:
            if self.settings.secure:
                raise Refusal(f"the sites together have fewer than {self.floor} {kind} (min_cell)")
            raise Refusal(
                f"a site has fewer than {self.floor} {kind} (min_cell), and a job with secure: false may show each "
                "site's sums. Make the job secure, which takes three sites, or leave that site out"
            )
        self.rows = total
        self.dropped = shown(await self.count("dropped rows", dropped)) if self.settings.complete_rows else 0
        if self.dropped is None:
            self.withhold("the number of dropped rows")

    async def _agree_on_columns(self, own: Mapping[str, int]) -> list[str]:
        """The names in an order that no file decides. Only digests travel, since a column may be named for a person."""
        named = [variable.name for variable in self.settings.variables()]
        if not self.settings.reads_all_columns():
            return named
        unnamed = {_digest(name): name for name in own if name not in named}
        uneven = await self._agree("columns", list(unnamed), _columns_that_a_site_lacks)
        for digest, (holders, lacking) in uneven.items():
            if len(holders) == 1 and len(self.sites) > 2:  # it is that site's extra, and no gap at the others
                unnamed.pop(digest, None)
                self.withhold("a column", f"only {holders[0]} has it")
                continue
            if self.site != holders[0]:
                await self._wait_for_error_of(holders[0])
                raise ccwf.Error("the sites' tables have different columns")
            name = unnamed[digest]
            column = f"the column {name!r}" if len(holders) > 1 else f"column number {own[name]}"
            remedy = "Rename or remove it, or name the study's `columns`"
            raise ccwf.Error(f"{lacking} lacks {column} of this site's table. {remedy}")
        return [*in_order(unnamed.values()), *named]

    async def _agree_on_spelling(self, columns: Sequence[str], headers: Mapping[str, str]) -> dict[str, str]:
        """Each column's name in the output: the job's spelling, or else the best that all sites' headers share."""
        names = {name: name for name in columns}
        named = {variable.name for variable in self.settings.variables()}
        if own := {name: spellings_of(headers[name]) for name in columns if name not in named}:
            places = await self._agree(
                "spellings",
                [list(map(_digest, spellings)) for spellings in own.values()],
                lambda by_site: list(map(first_shared, zip(*by_site.values(), strict=True))),
            )
            names |= {name: own[name][place] for name, place in zip(own, places, strict=True)}
        return names

    async def _agree_on_kinds(self, columns: Sequence[str], first_values: Mapping[str, Any]) -> dict[str, str | None]:
        """What each column holds: NUMBERS, TEXT, or None if no site has a value."""
        own = [first_values.get(name, (None, 0)) for name in columns]
        sites = await self._add("kinds", [[kind == NUMBERS, kind == TEXT] for kind, _ in own])
        holds = {}
        for name, (kind, row), (numbers, text) in zip(columns, own, sites.reshape(-1, 2), strict=True):
            if numbers and text:
                rarer, usual = (TEXT, NUMBERS) if text <= numbers else (NUMBERS, TEXT)
                if kind != rarer:
                    await self._wait_for_error_of(self._leader)  # or of whichever site has the rarer kind
                    raise ccwf.Error(f"the column {name!r} holds numbers at some sites, and text at others")
                raise row_fault(
                    name,
                    row,
                    f"holds {rarer}, and other sites have {usual} there. Recode it; or list a word for a missing value "
                    "under `missing` in the site's settings for the table; or, if both are levels, list the column "
                    "under `categorical`",
                )
            holds[name] = NUMBERS if numbers else TEXT if text else None
        return holds

    async def _without_ids(self, columns: list[str], like_ids: Mapping[str, bool | None]) -> list[str]:
        """Leave out each column that the job does not name, if it is like ids at some site and unlike them at none."""
        named = {variable.name for variable in self.settings.variables()}
        unnamed = [name for name in columns if name not in named]
        if not unnamed:
            return columns
        sites = await self._add("ids", [[like_ids[name] is True, like_ids[name] is False] for name in unnamed])
        ids = [name for name, (like, unlike) in zip(unnamed, sites.reshape(-1, 2), strict=True) if like and not unlike]
        for name in ids:
            self.withhold(
                f"the column {name}", "its whole numbers all differ, as ids do. To keep it, name the `columns`"
            )
        return [name for name in columns if name not in ids]

    async def _agree_on_levels(
        self, columns: Sequence[str], holds: Mapping[str, str | None], offers: Mapping[str, Any]
    ) -> dict[str, list[Level]]:
        """Set `schema`. Returns the level that stands for 0, if known, in each indicator that may have only one."""
        wanted = self.settings.wanted()
        levels = {}
        to_find = []
        for name in columns:
            variable = wanted.variable(name)
            is_listed = column_key(name) in wanted.categorical
            if variable.kind is ColumnKind.INDICATOR:
                to_find += [name] * (variable.level is not None and not is_listed)
            elif named := wanted.categorical.get(column_key(name)):
                levels[name] = named
            elif is_listed or variable.kind is ColumnKind.LEVELS or holds[name] == TEXT:
                to_find.append(name)

        def combine(by_site: Mapping[str, Any]) -> list[list[Level] | str]:
            by_column = zip(to_find, zip(*by_site.values(), strict=True), strict=True)
            return [agreed_levels(offers, holds[name] is not None) for name, offers in by_column]

        own = [None if (offer := offers.get(name, [])) is None else list(offer) for name in to_find]
        other_levels = {}
        refused = set()
        for name, found in zip(to_find, await self._agree("levels", own, combine), strict=True):
            if (level := wanted.variable(name).level) is not None:
                other_levels[name] = _other_level(name, level, found)
            elif not isinstance(found, str):
                levels[name] = tuple(found)
            elif wanted.variable(name) in wanted.variables or column_key(name) in wanted.categorical:
                raise Refusal(f"the column {name!r} is refused: {found}. {_name_the_levels(name)}")
            else:
                refused.add(name)
                self.withhold(f"the column {name}", found)
        self.schema = Schema(tuple(name for name in columns if name not in refused), levels)
        return other_levels

    async def _check_levels(self) -> None:
        """The label holds the schema, so that sites which were told different ones fail."""
        wanted = self.settings.wanted()
        label = ("levels in use", _digest(repr((self.schema.columns, sorted(self.schema.levels.items())))))
        own = await self.compute(site_part.presence)
        names = self.schema.columns
        ones = own["ones"] * [wanted.variable(name).level is not None for name in names]
        if not self.settings.secure:
            ones = (ones >= self.floor) * self.floor
        totals = await self.sum(label, {"unlisted": own["unlisted"] * wanted.complete_rows, "ones": ones})
        for name, unlisted, with_level in zip(names, totals["unlisted"], totals["ones"], strict=True):
            if unlisted:
                raise Refusal(
                    f"the column {name!r} has a level that no site holds often enough to name it (min_cell: "
                    f"{self.floor}), and the study would lose its rows. {_name_the_levels(name)}"
                )
            # A misspelt level would count as 0 everywhere. To tell none from few would show that somebody has it.
            if (level := wanted.variable(name).level) is not None and with_level < self.floor:
                raise Refusal(
                    f"the column {name!r} has the level {level!r} in no row, or in too few (min_cell: {self.floor})"
                )

    # Talking to the other sites.

    @property
    def _leader(self) -> str:
        return self.starting_site or self.sites[0]

    async def _wait_for_error_of(self, site: str) -> None:
        """Let that site fail the job. This returns only if it has not, and then the caller must."""
        await self.gather("its error", [site], timeout=_PATIENCE)

    async def _add(self, label: Label, counts: ArrayLike) -> Counts:
        return np.asarray((await self.sum(label, {"counts": np.asarray(counts, np.int64)}))["counts"], np.int64)

    async def _agree(self, topic: str, own: Any, combine: Callable[[dict[str, Any]], Any]) -> Any:
        """Give the leader `own`, unmasked, and return what it makes of all sites' values."""
        await self.send(self._leader, ("offer", topic), own)
        if self.site == self._leader:
            await self.send(self.sites, ("agreed", topic), combine(await self.gather(("offer", topic), self.sites)))
        return await self.receive(("agreed", topic), self._leader)


class Study(ccwf.ServerSideController):
    """The arguments that all studies have, and what a study says of itself."""

    kind: ClassVar[str]
    """The output's "study"."""
    functions: ClassVar[tuple[SiteFunction, ...]] = ()
    """All that the sites give to `compute` and `total`."""
    complete_rows: ClassVar[bool] = False
    """Whether a row with a missing value is dropped, as in a fit. No row may then have an unlisted level."""
    _secure_by_default = True

    categorical: list[str] | dict[str, list[Level]] | None = None

    def variables(self) -> Sequence[Variable]:
        """The columns that the arguments name, each once."""
        raise NotImplementedError

    def reads_all_columns(self) -> bool:
        """Whether the study takes the table's other columns too."""
        return False

    def wanted(self) -> Wanted:
        given = self.categorical or {}
        categorical = {column_key(name): tuple(given[name]) if isinstance(given, dict) else None for name in given}
        if isinstance(given, dict):
            categorical = {key: levels or None for key, levels in categorical.items()}  # [] leaves them to the sites
        return Wanted(self.variables(), categorical, self.reads_all_columns(), self.complete_rows)

    def needs(self) -> set[str]:
        return {"table"}

    def site_functions(self) -> Mapping[str, Callable[[Any, ccwf.Context], Any]]:
        wanted = self.wanted()
        on_table = (*self.functions, site_part.presence)
        return {
            "describe": partial(site_part.describe, wanted),
            "forget": site_part.forget,
            **{_name_of(function): partial(site_part.run_on_table, function, wanted) for function in on_table},
        }

    def check(self) -> Iterable[tuple[str, str]]:
        if self.num_rounds != 1:
            yield "num_rounds", f"a study has one round, not {self.num_rounds}."
        if self.min_clients and not self.secure:
            yield "min_clients", "a study needs every site, so it cannot have min_clients."
        yield from self._column_faults()
        yield from self._categorical_faults()

    def _column_faults(self) -> Iterable[tuple[str, str]]:
        variables = self.variables()
        if len(variables) > MAX_COLUMNS:
            yield "", f"a study takes at most {MAX_COLUMNS:,} columns, not {len(variables):,}."
        for key, count in Counter(column_key(variable.name) for variable in variables).items():
            if key and count > 1:
                yield "", f"the column {key!r} is named twice. A study uses each column in one way."
        for variable in variables:
            if variable.kind is ColumnKind.INDICATOR and not (variable.name.strip() and variable.level != ""):
                yield "", "an event or outcome is a column of 0 and 1, or one column and level, as in {status: dead}."
            elif not variable.name.strip():
                yield "", "a column's name is empty."

    def _categorical_faults(self) -> Iterable[tuple[str, str]]:
        variables = {column_key(variable.name): variable for variable in self.variables()}
        categorical = self.wanted().categorical
        if len(categorical) < len(self.categorical or ()):
            yield "categorical", "categorical names a column twice."
        for key, levels in categorical.items():
            variable = variables.get(key)
            keys = set(map(level_key, levels or ()))
            if variable is None and not self.reads_all_columns():
                yield "categorical", f"categorical names {key!r}, which the study does not use."
            elif variable and variable.kind in (ColumnKind.NUMBERS, ColumnKind.INDICATOR) and variable.level is None:
                yield "categorical", f"categorical names {key!r}, which the study needs as numbers."
            elif levels and len(levels) > MAX_NAMED_LEVELS:
                yield "categorical", f"a column has at most {MAX_NAMED_LEVELS} levels, and {key!r} has {len(levels):,}."
            elif levels and (len(keys) < len(levels) or "" in keys):
                yield "categorical", f"the levels of {key!r} must differ by more than spelling, and none be empty."
            elif levels and variable and variable.level is not None and level_key(variable.level) not in keys:
                yield "categorical", f"the levels of {key!r} lack {variable.level!r}."


def _name_of(function: SiteFunction) -> str:
    return f"study_{function.__name__}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _name_the_levels(column: str) -> str:
    return f"If it has levels, name them all, as in categorical: {{{column}: [FIRST, SECOND]}}"


def _columns_that_a_site_lacks(by_site: Mapping[str, Sequence[str]]) -> dict[str, tuple[list[str], str]]:
    """For each such column, the most common first: up to two sites that have it, and one that does not."""
    holders = defaultdict(list)
    for site, digests in by_site.items():
        for digest in digests:
            holders[digest].append(site)
    uneven = sorted((-len(sites), digest, set(sites)) for digest, sites in holders.items() if len(sites) < len(by_site))
    return {
        digest: (holders[digest][:2], next(site for site in by_site if site not in sites))
        for _, digest, sites in uneven
    }


def _other_level(column: str, level: Level, found: Sequence[Level] | str) -> list[Level]:
    """The one offered level of an indicator's column that stands for 0, or nothing if none was offered."""
    others = [] if isinstance(found, str) else [key for key in map(level_key, found) if key != level_key(level)]
    if len(others) > 1 or found in (TOO_MANY, NONE_SHARED):
        remedy = "Check its spelling. If all others stand for 0, list the column under `categorical`"
        raise Refusal(f"the column {column!r} has more than one level besides {level!r}. {remedy}")
    return others
