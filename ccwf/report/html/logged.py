"""The figure of one name that a job's code has logged: where each value goes on its axis."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias

from . import figures
from .figures import Chart, Series

Log: TypeAlias = dict[tuple[str, int], list[dict[str, Any]]]
"""The result's entries for each site and round."""

_VALUES_IN_A_ROUND = 300  # of one site's values without steps that are drawn


def logged_figure(entries: Iterable[dict[str, Any]]) -> tuple[Chart, str]:
    """The figure, and a note on how to read it.

    Steps that count on from round to round are the axis. Any others only place a value within its round.
    """
    log: Log = defaultdict(list)
    for entry in entries:
        log[entry["site"], entry["round"]].append(entry)
    sites: dict[str, Series] = {site: [] for site, _ in log}
    spans = _step_spans(log)
    if spans and _count_on(spans):
        for (site, _), own in log.items():
            sites[site] += [(entry["step"], entry["value"]) for entry in own]
        repeats = any(len(dict(series)) < len(series) for series in sites.values())
        return figures.curves(sites, [], axis="step"), "A site's values at the same step are averaged." * repeats
    spread = len(sites) <= figures.LINES  # quantiles need the sites' values at the same places
    first = min((low for low, _ in spans.values()), default=0)
    length = max((high for _, high in spans.values()), default=0) - first + 1
    for (site, round), own in log.items():
        by_step = (((entry["step"] - first) / length, entry["value"]) for entry in own)
        places = by_step if spans else _thinned([entry["value"] for entry in own])
        sites[site] += [(round + spread * place, value) for place, value in places]
    how = "averaged" if not spread else "placed by their steps" if spans else "spread evenly over it"
    return figures.curves(sites, []), f"A site's values within a round are {how}." * (max(map(len, log.values())) > 1)


def _step_spans(log: Log) -> dict[tuple[str, int], tuple[int, int]]:
    """The lowest and the highest step of each site in each round. It is empty unless every value has a step."""
    spans = {}
    for key, entries in log.items():
        steps: list[Any] = [entry.get("step") for entry in entries]
        if None in steps:
            return {}
        spans[key] = (min(steps), max(steps))
    return spans


def _count_on(spans: dict[tuple[str, int], tuple[int, int]]) -> bool:
    """Whether each site's steps go on from where its previous round left them."""
    return all(
        site != next_site or (next_low > low and next_low >= high)
        for ((site, _), (low, high)), ((next_site, _), (next_low, _)) in pairwise(sorted(spans.items()))
    )


def _thinned(values: list[float | None]) -> Iterator[tuple[float, float | None]]:
    """Each value with its place in the round, from 0 to 1. If there are too many, neighbours are averaged."""
    size = -(-len(values) // _VALUES_IN_A_ROUND)
    for start in range(0, len(values), size):
        group = values[start : start + size]
        if finite := [value for value in group if value is not None]:
            yield start / len(values), sum(value / len(finite) for value in finite)
        yield from [(start / len(values), None)] * (len(group) - len(finite))
