"""The sums of a job's record, which stay small however long the job ran."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from .kinds import Kind
from .record import SentEntry
from .repeats import REPEATS


@dataclass
class Traffic:
    """All that has gone to one receiver, of one kind."""

    messages: int = 0
    bytes: int = 0
    last: float = 0.0
    digest: str = ""
    """Of the latest thing."""


class FigureName(NamedTuple):
    """What tells one series of numbers from another. `source` is `update`, `score` or `logged`."""

    workflow: str
    source: str
    name: str


@dataclass
class Figure:
    """The values that have left under one name. None stands for those that are not finite."""

    times: int = 0
    latest: float | None = None
    lowest: float = math.inf
    highest: float = -math.inf

    def add(self, value: float | None) -> None:
        self.times += 1
        self.latest = value
        if value is not None:
            self.lowest = min(self.lowest, value)
            self.highest = max(self.highest, value)


@dataclass
class SentTotals:
    """A job's record, summed by kind and receiver, and by the names of its metrics."""

    first: float = math.inf
    last: float = 0.0
    traffic: dict[tuple[str, str], Traffic] = field(default_factory=dict)
    """By kind and receiver."""
    figures: dict[FigureName, Figure] = field(default_factory=dict)
    texts: dict[tuple[str, str], float] = field(default_factory=dict)
    """When each warning and error last left, by its kind and text."""

    @classmethod
    def of(cls, entries: Iterable[SentEntry | None]) -> Self:
        totals = cls()
        workflow = ""
        for entry in filter(None, entries):
            workflow = entry.workflow or workflow  # the daemon does not know a commit's
            totals._add(entry, workflow)
        return totals

    def bytes_by_kind(self) -> Counter[str]:
        sums: Counter[str] = Counter()
        for (kind, _), traffic in self.traffic.items():
            sums[kind] += traffic.bytes
        return sums

    def _add(self, entry: SentEntry, workflow: str) -> None:
        self.first = min(self.first, entry.time)
        self.last = max(self.last, entry.time)
        traffic = self.traffic.setdefault((entry.kind, entry.to), Traffic())
        traffic.messages += entry.count
        traffic.bytes += entry.bytes
        traffic.last = max(traffic.last, entry.time)
        traffic.digest = entry.digest or traffic.digest
        for source, name, value in _numbers_in(entry):
            self.figures.setdefault(FigureName(workflow, source, name), Figure()).add(value)
        if entry.kind in (Kind.WARNING, Kind.ERROR) and entry.about != REPEATS:
            self.texts[entry.kind, entry.about] = entry.time


def _numbers_in(entry: SentEntry) -> Iterator[tuple[str, str, float | None]]:
    for score in entry.scores:
        source = Kind.UPDATE if Kind.UPDATE in (entry.kind, score.of) else Kind.SCORE
        yield source, "examples", score.examples
        for name, value in score.metrics.items():
            yield source, name, value
    for name, value, _ in entry.logged:
        yield "logged", name, value
