"""The workflow `kaplan_meier`: survival curves on intervals that are merged up to the floor, and the log-rank test."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..study import Refusal, Study, StudyClient
from ..variables import ColumnKind, Indicator, Variable
from . import merging, site_rows, survival
from .conduct import conduct
from .quantiles import round_step, search
from .site_rows import Scope
from .steps import Array, Floor, Question, Steps, together, total

MAX_INTERVALS = 10_000
_DEFAULT_INTERVALS = 200
_FOLLOWED_SHARE = 0.99


@dataclass
class Curves:
    """The procedure that makes the output of `kaplan_meier`."""

    floor: Floor
    time: str
    event: str
    by: str | None
    levels: tuple[str, ...]
    """Those of `by`, or one name for all rows."""
    interval: float | None
    withheld: list[tuple[str, str]] = field(default_factory=list)
    """What is withheld, and why."""

    def make(self) -> Steps[dict[str, Any]]:
        output: dict[str, Any] = {"time": self.time, "groups": dict.fromkeys(self.levels), "log_rank": None}
        if self.by:
            output["by"] = self.by
        output["dropped"] = yield from self._dropped()
        groups = yield from self._groups_with_enough()
        if groups:
            step, length = yield from self._grid(groups)
            groups, length = yield from self._end(groups, step, length)
        if groups:
            shared = yield from self._cuts(groups, step, length, 0, length)
            curves = yield from together(self._curve(group, step, [0, *shared, length]) for group in groups)
            output["groups"].update(zip((self.levels[group] for group in groups), curves, strict=True))
            if len(groups) > 1:
                output["log_rank"] = yield from self._log_rank(groups)
        for level, curve in output["groups"].items():
            if curve is None:
                what = f"the curve where {self.by} is {level}" if self.by else "the curve"
                self.withheld.append((what, "it has fewer rows, events or censored rows than min_cell"))
        return output

    def _scope(self, groups: Iterable[int]) -> Scope:
        levels = list(groups) if self.by else []
        return Scope(by=self.by, levels=levels, has_rest=not self.by, needs=[self.time, self.event])

    def _ended(self, groups: Iterable[int], times: list[float]) -> Question:
        return Question(site_rows.ended, (self._scope(groups), self.time, self.event, times))

    def _dropped(self) -> Steps[int | None]:
        """How many rows lack a time, an event or a group."""
        rows = yield from self.floor.counts(Question(site_rows.left_out, (self._scope(range(len(self.levels))),)))
        if (yield from self.floor.anywhere(self.floor.is_small(rows)))[0]:
            self.withheld.append(("the number of dropped rows", "they are fewer than min_cell"))
            return None
        return int((yield from self.floor.pooled(rows))[0])

    def _log_rank(self, groups: list[int]) -> Steps[dict[str, Any] | None]:
        """The test on exact times, stratified by site. On intervals, unequal censoring would pass for an effect."""
        arguments = (self._scope(groups), self.time, self.event)
        counts = yield from self.floor.counts(Question(site_rows.compared, arguments))
        is_small, is_compared = yield from self.floor.anywhere([self.floor.is_small(counts), counts > 0])
        if is_small.any():
            why = "it compares the groups within each site, and would rest on fewer rows or events than min_cell"
        elif test := survival.log_rank((yield from total(Question(site_rows.log_rank_terms, arguments)))):
            return {**test, "groups": [self.levels[group] for group in np.array(groups)[is_compared[:-1]]]}
        else:
            why = "it compares the groups within each site, and no site has an event that tells two of them apart"
        self.withheld.append(("the log-rank test", why))
        return None

    def _groups_with_enough(self) -> Steps[list[int]]:
        """No time of any other group is looked at."""
        floor = self.floor
        events, censored = (yield from floor.counts(self._ended(range(len(self.levels)), [site_rows.LARGEST])))[..., 0]
        is_small = floor.is_small(events) | floor.is_small(events + censored)
        is_small, has_rows = yield from floor.anywhere([is_small, events + censored > 0])
        return [int(group) for group in np.flatnonzero(has_rows & ~is_small)]

    def _grid(self, groups: list[int]) -> Steps[tuple[Decimal, int]]:
        """The width and number of the finest intervals. They end near a quantile, since the last time is one row's."""
        (latest,) = (yield from search(self.floor, self._scope(groups), self.time, None, [_FOLLOWED_SHARE])).values
        if self.interval is not None:
            step = Decimal(repr(self.interval))
        else:
            step = round_step(latest / _DEFAULT_INTERVALS) if latest > 0 else Decimal(1)
            if not (yield from total(Question(site_rows.has_fractions, (self.time,))))[0]:
                step = max(step, Decimal(1))
        length = max(math.ceil(Decimal(repr(latest)) / step), 1)
        if length > MAX_INTERVALS:
            raise Refusal(f"interval: {self.interval:g} would give over {MAX_INTERVALS:,} intervals. Make it longer")
        return step, length

    def _end(self, groups: list[int], step: Decimal, length: int) -> Steps[tuple[list[int], int]]:
        """Where the curves end, and which groups have no small count up to there. Later rows count as censored."""
        floor = self.floor
        ends = sorted({math.ceil(length * sixteenths / 16) for sixteenths in range(8, 17)})
        ended = yield from floor.counts(self._ended(groups, [*(float(end * step) for end in ends), site_rows.LARGEST]))
        events, all_events, rows = ended[0, :, :-1], ended[0, :, -1:], ended[:, :, -1:].sum(axis=0)
        fails = floor.is_small(events) | floor.is_small(rows - events)
        fails, leaves_few = yield from floor.anywhere([fails, floor.is_small(all_events - events)])
        # A reader may know the number of all events, so an end is better if it leaves no small number of them.
        best = max(
            range(len(ends)), key=lambda end: (-fails[:, end].sum(), not leaves_few[~fails[:, end], end].any(), end)
        )
        return [group for group, failed in zip(groups, fails[:, best], strict=True) if not failed], ends[best]

    def _cumulative(self, groups: list[int], step: Decimal, length: int, places: list[int]) -> Steps[Array]:
        """`Floor.counts` up to each of `places` in the grid: a line of events for each group, then of censored rows."""
        times = [float(place * step) if place else -1.0 for place in places]  # The first interval includes 0.
        ended = yield from self.floor.counts(self._ended(groups, [*times, site_rows.LARGEST]))
        events, censored = ended[..., :-1].copy()
        if places[-1] == length:
            censored[:, -1] = ended[..., -1].sum(axis=0) - events[:, -1]
        return np.vstack([events, censored])

    def _cuts(self, groups: list[int], step: Decimal, length: int, start: int, end: int) -> Steps[list[int]]:
        return merging.cuts(self.floor, partial(self._cumulative, groups, step, length), start, end)

    def _curve(self, group: int, step: Decimal, shared: list[int]) -> Steps[dict[str, list[Any]]]:
        """Cuts the shared intervals further where this group's own counts allow, since long ones bias the curve."""
        floor, length = self.floor, shared[-1]
        own = yield from together(self._cuts([group], step, length, *span) for span in pairwise(shared))
        places = sorted(chain(shared, *own))
        ends = [float(place * step) for place in places[1:]]
        events, censored = np.diff((yield from self._cumulative([group], step, length, places)))
        at_risk = np.cumsum((events + censored)[::-1])[::-1]
        early = yield from self._censored_early(group, ends, events, censored)
        # The early rows may be few, so they are rounded. That must not take a curve to 0 by leaving it no survivor.
        most = np.clip(at_risk - events - 1, 0, censored) // floor.rows
        early = floor.rows * np.minimum((early + floor.rows // 2) // floor.rows, most)
        at_risk, early, events = yield from floor.pooled(np.array([at_risk, early, events]))
        return survival.curve(ends, at_risk, at_risk - early, events)

    def _censored_early(self, group: int, ends: list[float], events: Array, censored: Array) -> Steps[Array]:
        """For each interval, the rows censored before the mean time of its events, as `Floor.counts`.

        Counted as at risk, they would make a group with much censoring look better than it is.
        """
        question = Question(site_rows.event_times, (self._scope([group]), self.time, self.event, ends))
        sums = (yield from self.floor.counts(question)) * ends
        middles = np.array([(start + end) / 2 for start, end in pairwise([0, *ends])])
        means = np.where(events > 0, sums / np.maximum(events, 1), middles)
        # A row that is censored at the very time of the events is at risk, whatever the rounding of their mean.
        limits = means - 1e-9 * np.array(ends)
        _, (so_far,) = yield from self.floor.counts(self._ended([group], limits.tolist()))
        return np.asarray(np.maximum(so_far - (np.cumsum(censored) - censored), 0))


class KaplanMeierClient(StudyClient):
    """Takes part in the sums of `Curves`."""

    settings: "KaplanMeier"

    async def analyse(self) -> dict[str, Any]:
        settings = self.settings
        curves = Curves(
            floor=Floor(self.floor, settings.secure),
            time=settings.time,
            event=Variable.indicator(settings.event).name,
            by=settings.by,
            levels=self.schema.levels[settings.by] if settings.by else ("all",),
            interval=settings.interval,
        )
        return await conduct(self, curves.make(), curves.withheld)


class KaplanMeier(Study):
    """Survival curves with their bands, and the log-rank test between them, stratified by site."""

    client = KaplanMeierClient
    kind = "kaplan_meier"
    functions = (site_rows.answer,)

    time: str
    """The column with each row's time to its event, or to its censoring."""
    event: Indicator
    """A column that is 1 for an event and 0 for a censored row, or `{column: level}`."""
    by: str | None = None
    """A column of levels. Each level gets a curve."""
    interval: float | None = None
    """The width of the intervals before they are merged, in the unit of `time`. By default it suits the times."""

    def variables(self) -> list[Variable]:
        by = [] if self.by is None else [Variable(self.by, ColumnKind.LEVELS)]
        return [Variable(self.time, ColumnKind.NUMBERS), Variable.indicator(self.event), *by]

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        if self.interval is not None and not 0 < self.interval < site_rows.LARGEST:
            yield "interval", f"interval must be a length of time above 0, not {self.interval:g}."
