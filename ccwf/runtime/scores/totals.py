"""The totals of all sites' scores, found by sums alone, so that nobody sees a site's examples, metrics or their names.

1. The flags: how many sites have examples for each score, and how many have a value of each metric.
2. The values: examples, weights and weighted values, but only those that enough sites have and none lacks.
3. For any AUC, the sums of workflow/pooling/ranks.py.

Every site derives each step from the totals so far, so all make the same sums.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ...codec import decode, encode
from ...errors import Error, ProtocolError, listing
from ...logs import log
from ...tensors.arrays import Array
from ...workflow.pooling.ranks import Counts, pool_aucs
from ...workflow.records import Score, Total
from ..sums.exact_encoding import MAX_NUMBERS
from ..sums.slots import hash_of
from ..sums.summer import Summer
from . import name_table
from .pooler import FORMS, auc_warning

MAX_SCORES = 100  # in one call
Scores: TypeAlias = dict[str, Score | None]
_SCORE_BITS = 7  # of a metric's key, which say whose metric it is
_LENGTH_BITS = 10  # of a metric's key, which give the length of its name in bytes
_LETTERS = 4  # bytes of a name in one number
_NO_CASE = "A site with no case for it can give a ccwf.Mean with a count of 0, or an empty ccwf.AUC"


class _ScoreFlags(NamedTuple):
    """How many sites each of these holds for, of one score. In a site's input each is 0 or 1."""

    given: int
    with_examples: int
    uncounted: int
    scores_input: int


class _MetricFlags(NamedTuple):
    """How many sites report one metric, how many of them have no finite value, and how many have one in each form."""

    reported: int
    not_finite: int
    plain: int
    sum: int
    mean: int
    auc: int

    @property
    def contributors(self) -> int:
        return self.plain + self.sum + self.mean + self.auc


class _OwnMetric(NamedTuple):
    """What this site has of one metric."""

    name: str
    state: Literal["not_finite", "no_case", "plain", "sum", "mean", "auc"]
    value: float
    weight: float
    histogram: bytes


@dataclass
class _Metric:
    """A metric that enough sites report, as all sites know it."""

    key: int
    score: str
    flags: _MetricFlags
    withheld: str | None
    """Why it is not summed, as words that follow "since"."""
    name: str = ""
    value: float = math.nan


class ScoreSummer:
    """One site's part in one call of `sum_scores`."""

    def __init__(
        self, summer: Summer, label: str, round: int, *, sites: int, floor: int, warn: Callable[[str], None]
    ) -> None:
        """`floor` is the fewest sites from which this site lets a total come. The highest of all sites' holds."""
        self._summer = summer
        self._round = round
        self._sites = sites
        self._floor = min(floor, sites + 1)
        self._warn = warn
        self._names = (f"scores {label}, step {step}" for step in itertools.count())
        self._scores: Scores = {}
        self._own: dict[int, _OwnMetric] = {}

    async def run(self, scores: Mapping[str, Score | None]) -> dict[str, Total | None]:
        flags, metric_flags = await self._sum_flags(_checked(scores))
        shown = [name for name, of_score in flags.items() if self._has_enough(name, of_score)]
        metrics = self._metrics_to_show(flags, metric_flags)
        examples = await self._sum_values(shown, metrics) if shown else {}
        await self._pool_aucs([metric for metric in metrics if metric.flags.auc and not metric.withheld])
        by_score = {name: [metric for metric in metrics if metric.score == name] for name in scores}
        return {
            name: self._total(flags[name], examples.get(name, 0), by_score[name]) if flags[name].given else None
            for name in scores
        }

    # The flags.

    async def _sum_flags(self, scores: Scores) -> tuple[dict[str, _ScoreFlags], dict[int, _MetricFlags]]:
        self._use(scores)
        first = {
            "floors": np.arange(self._sites + 2) == self._floor,
            **{f"of {name}": np.array(_flags_of(score), np.int64) for name, score in self._scores.items()},
            "names": self._table(name_table.SIZES[0]),
        }
        # After a recovery these flags may be those of the first attempt. The later sums must then be of its scores too.
        note = encode(self._scores)
        totals, kept = await self._summer.engine_sum_with_note(next(self._names), first, self._round, note)
        if kept != note:
            self._use(decode(kept, Scores))
        self._floor = max(self._floor, int(np.flatnonzero(totals["floors"]).max(initial=0)))
        flags = {name: _ScoreFlags(*totals[f"of {name}"].tolist()) for name in self._scores}
        entries = name_table.entries_in(totals["names"])
        for size in name_table.SIZES[1:]:
            if entries is None:
                entries = name_table.entries_in((await self._sum({"names": self._table(size)}))["names"])
        if entries is None:
            raise Error("the sites together report too many different metrics to be summed. Report fewer")
        return flags, {key: _MetricFlags(*entries[key]) for key in sorted(entries)}

    def _use(self, scores: Scores) -> None:
        self._scores = dict(sorted(scores.items()))
        self._own = {
            _key_of(place, name): _own_metric(score, name, self._sites)
            for place, score in enumerate(self._scores.values())
            if score and score.examples
            for name in score.metrics
        }

    def _table(self, size: int) -> Counts:
        states = _MetricFlags._fields[1:]
        entries = {key: [own.state == state for state in states] for key, own in self._own.items()}
        return name_table.table_of(entries, size, len(states))

    def _has_enough(self, name: str, flags: _ScoreFlags) -> bool:
        if 0 < flags.uncounted < flags.with_examples:
            raise Error(f"the scores of {name!r} cannot be weighed, since only some sites gave a number of examples")
        if 0 < flags.with_examples < self._floor:
            self._warn(f"the total of {name!r} is withheld, since {self._too_few(flags.with_examples, 'examples')}")
        elif 0 < flags.with_examples < flags.given:
            self._warn(f"the total of {name!r} is without {_sites(flags.given - flags.with_examples)} with no examples")
        return flags.with_examples >= self._floor

    def _metrics_to_show(self, flags: dict[str, _ScoreFlags], found: dict[int, _MetricFlags]) -> list[_Metric]:
        """The metrics whose names may be known. That a site reports a name can tell that it has such a patient."""
        scores = list(flags)
        metrics = []
        rare: dict[str, list[int]] = {}
        for key, of_metric in found.items():
            score = scores[key % 2**_SCORE_BITS % len(scores)]
            sites = flags[score].with_examples
            if of_metric.reported >= self._floor:
                metrics.append(_Metric(key, score, of_metric, self._why_withheld(of_metric, sites)))
            elif sites >= self._floor:
                rare.setdefault(score, []).append(key)
        for score, keys in rare.items():
            problem = f"metrics of {score!r} are withheld, since fewer than {self._floor} sites report them"
            self._warn(f"some {problem}. The logs of those sites name them")
            if own := [repr(self._own[key].name) for key in keys if key in self._own]:
                log.warning("these %s: %s", problem, listing(own, 20))
        return metrics

    def _why_withheld(self, flags: _MetricFlags, sites: int) -> str | None:
        """`sites` have examples. A total that lacks one of them would show that site's figures, as a difference.

        Weighing the others alike is no way out. That is another mean, and a sum of fractions shows their denominators.
        """
        if flags.not_finite:
            return f"it is not finite at {_sites(flags.not_finite)}. {_NO_CASE}"
        if flags.reported < sites and (flags.plain or flags.auc):
            return f"it is missing at {_sites(sites - flags.reported)} with examples. {_NO_CASE}"
        if 0 < flags.contributors < self._floor:
            return self._too_few(flags.contributors, "a value")
        return None

    # The values.

    async def _sum_values(self, shown: list[str], metrics: list[_Metric]) -> dict[str, int]:
        """Give each metric its name and, unless it is an AUC, its value. Returns the examples of each score."""
        summed = [metric for metric in metrics if not metric.flags.auc and not metric.withheld]
        own_scores = [self._scores[name] for name in shown]
        totals = await self._sum(
            {
                "examples": np.array([score.examples if score else 0 for score in own_scores], np.int64),
                "names": np.concatenate([np.zeros(0, np.int64), *map(self._spelling, metrics)]),
                "values": np.array([self._term(metric) for metric in summed], np.float64).reshape(-1, 2),
            }
        )
        letters = totals["names"]
        for metric in metrics:
            own, letters = np.split(letters, [_numbers_in_name(metric.key)])
            metric.name = _read_name(own // metric.flags.reported, metric.key)
            self._check(metric)
        for metric, (weighted, weight) in zip(summed, totals["values"].tolist(), strict=True):
            metric.value = weighted if metric.flags.sum else weighted / weight if weight else math.nan
        return dict(zip(shown, totals["examples"].tolist(), strict=True))

    def _spelling(self, metric: _Metric) -> Counts:
        """The metric's name as numbers, or zeros. Their sum tells it to the sites that do not report it."""
        name = _as_bytes(self._own[metric.key].name) if metric.key in self._own else b""
        return np.frombuffer(name.ljust(_numbers_in_name(metric.key) * _LETTERS, b"\0"), "<u4").astype(np.int64)

    def _term(self, metric: _Metric) -> tuple[float, float]:
        """This site's weighted value, and its weight."""
        own = self._own.get(metric.key)
        if own is None or own.state == "no_case":
            return 0, 0
        return own.weight * own.value, own.weight

    def _check(self, metric: _Metric) -> None:
        """Refuse a metric that sites give in different forms, and say why one is withheld."""
        flags = metric.flags
        subject = f"the metric {metric.name!r} of {metric.score!r}"
        forms = [words for kind, words in FORMS.items() if getattr(flags, kind or "plain")]
        if len(forms) > 1:
            raise Error(f"{subject} is {forms[0]} at some sites, and {forms[1]} at others")
        if metric.withheld:
            self._warn(f"{subject} is withheld, since {metric.withheld}")

    async def _pool_aucs(self, metrics: list[_Metric]) -> None:
        async def add(counts: Counts) -> Counts:
            parts = np.split(counts, range(MAX_NUMBERS, len(counts), MAX_NUMBERS))
            return np.concatenate([(await self._sum({"counts": part}))["counts"] for part in parts])

        histograms = [self._own[metric.key].histogram if metric.key in self._own else b"" for metric in metrics]
        for metric, auc in zip(metrics, await pool_aucs(histograms, add), strict=True):
            metric.value = auc.value
            if warning := auc_warning(metric.name, auc):
                self._warn(warning)

    def _total(self, flags: _ScoreFlags, examples: int, metrics: list[_Metric]) -> Total:
        metrics = sorted(metrics, key=lambda metric: metric.name)
        return Total(
            examples=examples,
            metrics={metric.name: metric.value for metric in metrics},
            sites=flags.with_examples,
            not_finite={metric.name: metric.flags.not_finite for metric in metrics if metric.flags.not_finite},
            withheld=tuple(metric.name for metric in metrics if metric.withheld),
            scores_input=0 < flags.scores_input == flags.with_examples,
        )

    async def _sum(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return await self._summer.engine_sum(next(self._names), arrays, self._round)

    def _too_few(self, sites: int, what: str) -> str:
        return f"only {_sites(sites)} {'has' if sites == 1 else 'have'} {what} for it, and a total needs {self._floor}"


def _checked(scores: Mapping[str, Score | None]) -> Scores:
    """The scores with plain numbers. A workflow's own `Score` may hold NumPy's, or anything else."""
    try:
        plain: Scores = decode(encode(scores, enc_hook=lambda number: number.item()), Scores)
    except (ProtocolError, AttributeError, OverflowError, TypeError, ValueError):  # whose text may quote a figure
        plain = {}
    if not 0 < len(plain) <= MAX_SCORES or not all(isinstance(score, Score | None) for score in scores.values()):
        raise Error(f"sum_scores takes a dict from 1 to {MAX_SCORES} names to a ccwf.Score or None")
    return plain


def _flags_of(score: Score | None) -> _ScoreFlags:
    if score is None or not score.examples:
        return _ScoreFlags(score is not None, 0, 0, 0)
    return _ScoreFlags(1, 1, not score.counted, score.scores_input)


def _own_metric(score: Score, name: str, sites: int) -> _OwnMetric:
    value = score.metrics[name]
    part = score.pooled.get(name)
    weight = part.count if part else score.examples - score.rounded_up_by
    if part and not weight:
        return _OwnMetric(name, "no_case", value, weight, b"")
    if part and part.kind == "auc":
        if not part.histogram:
            raise Error("sum_scores takes this site's own scores, as `train` and `evaluate` have returned them")
        return _OwnMetric(name, "auc", value, weight, part.histogram)
    fits = abs(value) * max(weight, 1) * sites < 2**126  # a larger value counts as infinite, since no sum holds it
    return _OwnMetric(name, (part.kind if part else "plain") if fits else "not_finite", value, weight, b"")


def _key_of(place: int, name: str) -> int:
    """A metric's key in the table of names: a hash of its name, that name's length, and the place of its score."""
    text = _as_bytes(name)
    hashed = int.from_bytes(hash_of("name", text)) % (1 << name_table.KEY_BITS - _LENGTH_BITS - _SCORE_BITS)
    return (hashed << _LENGTH_BITS | len(text)) << _SCORE_BITS | place


def _length_of_name(key: int) -> int:
    return (key >> _SCORE_BITS) % (1 << _LENGTH_BITS)


def _numbers_in_name(key: int) -> int:
    return -(-_length_of_name(key) // _LETTERS)


def _as_bytes(name: str) -> bytes:
    text = name.encode()
    if len(text) >= 2**_LENGTH_BITS:
        raise Error(f"the name of a metric to sum has at most {2**_LENGTH_BITS - 1:,} bytes")
    return text


def _read_name(numbers: Counts, key: int) -> str:
    name = numbers.astype("<u4").tobytes()[: _length_of_name(key)].decode(errors="ignore")
    if _key_of(key % 2**_SCORE_BITS, name) != key:
        raise ProtocolError("the sites' names of a metric do not add up")
    return name


def _sites(count: int) -> str:
    return "1 site" if count == 1 else f"{count:,} sites"
