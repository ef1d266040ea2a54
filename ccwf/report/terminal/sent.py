"""A site's record of what left it, as text for its owner, or for the author of a simulated job."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence

from ...console.tables import table
from ...console.text import label
from ...errors import escaped, listing
from ...gate.kinds import Kind
from ...gate.record import SentEntry
from ...gate.totals import SentTotals
from ..text import counted, number

MAX_ROWS = 20  # of a table that grows with a job's metrics, texts or sites
MAX_RECEIVERS = 4  # of one kind that get a row each
_KIND_ORDER = {str(kind): place for place, kind in enumerate(Kind)}


def job_overview(totals: SentTotals) -> str:
    """One job's record at a glance: its traffic, the numbers that left, and the warnings and errors."""
    if not totals.traffic:  # a full disk has kept the first entry out of the file
        return "Nothing of this job has left, as far as its record goes."
    sent = totals.bytes_by_kind().total()
    blocks = [f"{size(sent)} left from {when(totals.first)} to {when(totals.last)}.", _traffic(totals)]
    if totals.figures:
        rows = [
            (workflow, source, name, f"{figure.times:,}", *map(_figure, (figure.latest, figure.lowest, figure.highest)))
            for (workflow, source, name), figure in totals.figures.items()
        ]
        blocks.append(_shortened(["workflow", "in", "name", "times", "latest", "lowest", "highest"], rows, "name"))
    if totals.texts:
        texts = sorted(totals.texts.items(), key=lambda item: item[1], reverse=True)
        blocks.append(_shortened(["last", "kind", "text"], [(when(at), *said) for said, at in texts], "earlier text"))
    return "\n\n".join(blocks)


def jobs_overview(jobs: Iterable[tuple[str, str, SentTotals]]) -> str:
    """A row for each job's id, name and totals."""
    rows = []
    for job, name, totals in jobs:
        receivers = sorted({to for _, to in totals.traffic})
        last = when(totals.last) if receivers else None
        rows.append((job[:8], name, last, size(totals.bytes_by_kind().total()), listing(receivers, 5) or None))
    return table(["job", "name", "last sent", "bytes", "to"], rows)


def sites_overview(sites: Mapping[str, SentTotals]) -> str:
    """A column for each of a few simulated sites, with the bytes of each kind that it has sent."""
    sums = [totals.bytes_by_kind() for totals in sites.values()]
    kinds = sorted({kind for each in sums for kind in each}, key=_place)
    rows = [(kind, *(size(each[kind]) if kind in each else None for each in sums)) for kind in kinds]
    return table([""] * (len(sites) + 1), [("sent by", *sites), *rows])


def entry_line(entry: SentEntry) -> str:
    """All that the record says of one thing, on one line."""
    parts = [when(entry.time), f"{entry.kind} to {entry.to}", f"{entry.bytes:,} B", entry.digest, entry.workflow]
    parts += ["" if entry.round is None else f"round {entry.round}", entry.about]
    parts += [f"{entry.count:,} times"] if entry.count > 1 else []
    for score in entry.scores:
        metrics = " ".join(f"{name}={value}" for name, value in score.metrics.items())
        parts.append(f"{score.of} examples={score.examples} {metrics}".strip())
    parts += [f"{name}={value}" for name, value, _ in entry.logged]
    return escaped("  ".join(filter(None, parts)))


def size(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count} B"


def when(timestamp: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def _traffic(totals: SentTotals) -> str:
    rows: list[Sequence[object]] = []
    for kind in sorted(totals.bytes_by_kind(), key=_place):
        each = {to: traffic for (of, to), traffic in sorted(totals.traffic.items()) if of == kind}
        if len(each) <= MAX_RECEIVERS:
            groups = {to: [traffic] for to, traffic in each.items()}
        else:
            groups = {listing(list(each), 2): list(each.values())}
        for to, group in groups.items():
            latest = max(group, key=lambda traffic: traffic.last)
            messages = f"{sum(traffic.messages for traffic in group):,}"
            sent = size(sum(traffic.bytes for traffic in group))
            digest = latest.digest.partition(":")[2][:8]
            rows.append((kind, label(to), messages, sent, when(latest.last), digest or None))
    return table(["kind", "to", "messages", "bytes", "last", "digest"], rows)


def _place(kind: str) -> int:
    return _KIND_ORDER.get(kind, len(_KIND_ORDER))


def _figure(value: float | None) -> str:
    if value is not None and math.isfinite(value) and float(value).is_integer() and abs(value) < 1e15:
        return f"{value:,.0f}"
    return number(value)


def _shortened(head: Sequence[str], rows: Sequence[Sequence[object]], noun: str) -> str:
    more = len(rows) - MAX_ROWS
    return table(head, rows[:MAX_ROWS]) + (f"\n... and {counted(more, noun)}, which --all shows" if more > 0 else "")
