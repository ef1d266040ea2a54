"""Names and numbers as people read them."""

import math
from collections.abc import Collection, Mapping, Sized

from ..console.text import label, printable
from ..errors import listing


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None) -> str:
    """A metric to four places, or with an exponent. None is how result.json holds a value that is not finite."""
    if value is None or not math.isfinite(value):
        return "nan"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.2e}"


def span(values: Collection[float]) -> str:
    """The lowest and the highest value, or just one if they read the same."""
    return " to ".join(dict.fromkeys(map(number, (min(values), max(values)))))


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def metric_list(metrics: Mapping[str, float | None], limit: int, first: str | None = None) -> str:
    """Up to `limit` metrics with their values, beginning with the one named `first`."""
    names = sorted(metrics, key=lambda name: name != first)
    return listing([f"{label(name)} {number(metrics[name])}" for name in names], limit)


def extreme(metric: str, mode: str | None) -> str:
    """What makes a round the best, such as "lowest loss". It is the metric alone if the workflow recorded no mode."""
    word = {"max": "highest", "min": "lowest"}.get(mode or "")
    return f"{word} {label(metric)}" if word else label(metric)


def notice_line(subject: str, site: str | None, round: int | None, detail: str) -> str:
    """The line for an event, whose `subject` is its kind, or for a warning, whose subject is its workflow."""
    parts = [label(subject), label(site or ""), "" if round is None else f"round {round}"]
    return ", ".join(filter(None, parts)) + (f": {printable(detail)}" if detail else "")


def counted_sites(sites: Sized, simulated: bool) -> str:
    return counted(len(sites), "simulated site" if simulated else "site")
