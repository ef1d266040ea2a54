"""What a site contributes to a pooled metric, and the overall value that follows from all sites' contributions.

NumPy is imported late, with `histograms.py` and `ranks.py`, since `ccwf check` loads this module.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from ...errors import Error

MAX_BINS_IN_ALL = 2**17  # in the AUCs of one task, so that its score fits into a message
MAX_HISTOGRAM_BYTES = 17 * MAX_BINS_IN_ALL  # for those: 16 for each bin, and a header for each histogram


@dataclass(frozen=True, slots=True)
class Part:
    """What a `Score` holds of a pooled metric, beside the site's own value of it.

    The part of an AUC has just one of `histogram`, `ticket` and `overall`.
    """

    kind: Literal["sum", "mean", "auc"]
    count: Annotated[float, Meta(ge=0, le=2**53)] = 1.0
    """A mean's weight, the cases of an AUC, and 1 for a sum. With 0 the site has nothing to contribute."""
    histogram: bytes = field(default=b"", repr=False)
    """An AUC's histogram, which holds single patients. It never leaves its site."""
    ticket: int | None = None
    """What a receiver of the score gets in place of the histogram: the number under which its site keeps it."""
    overall: float | None = None
    """What a record holds in place of the histogram: the AUC over all sites that it was pooled with."""

    def smallest_count(self) -> float:
        """The smallest number of cases, other than 0, that this part tells of. Infinite if there is none."""
        counts: Iterable[float] = [self.count] if self.kind == "mean" else []
        if self.histogram:
            from .histograms import Histogram

            counts = Histogram.from_bytes(self.histogram).class_sizes()
        return min(filter(None, counts), default=math.inf)


class PooledNumber(float):
    """A site's own value of a pooled metric, with its `part`, on the way from the job's code to a `Score`."""

    part: Part

    def __new__(cls, value: float, part: Part) -> Self:
        number = super().__new__(cls, value)
        number.part = part
        return number


class Pooled:
    """The base of `Sum`, `Mean` and `AUC`, by which `flatten` knows them without importing NumPy."""

    _numbers: Any
    """A `PooledNumber`, or lists or a dict of them."""


def separated(numbers: Mapping[str, float]) -> tuple[dict[str, float], dict[str, Part]]:
    """Return a task's metrics as plain numbers, and the parts of the pooled ones within MAX_HISTOGRAM_BYTES."""
    parts = {name: number.part for name, number in numbers.items() if isinstance(number, PooledNumber)}
    if sum(len(part.histogram) for part in parts.values()) > MAX_HISTOGRAM_BYTES:
        from .histograms import Histogram

        histograms = {name: Histogram.from_bytes(part.histogram) for name, part in parts.items() if part.histogram}
        for name, histogram in histograms.items():
            smaller = histogram.limited_to(MAX_BINS_IN_ALL // len(histograms))
            parts[name] = replace(parts[name], histogram=smaller.to_bytes())
    return {name: float(number) for name, number in numbers.items()}, parts


def joined(numbers: Mapping[str, float], parts: Mapping[str, Part]) -> dict[str, float]:
    """The reverse of `separated`."""
    return {name: PooledNumber(value, parts[name]) if name in parts else value for name, value in numbers.items()}


def overall_value(contributions: Sequence[PooledNumber]) -> float:
    """A pooled metric's value over the sites. A sum and a mean leave out the values that are not finite.

    An AUC whose histograms have stayed at their sites raises an Error, until `pool` has had the sites pool it.
    """
    parts = [number.part for number in contributions]
    if parts[0].kind == "mean":
        return weighted_mean([(number.part.count, number) for number in contributions if number.part.count])
    if parts[0].kind == "sum":
        finite = [number for number in contributions if math.isfinite(number)]
        return math.fsum(finite) if finite and math.isfinite(sum(map(abs, finite))) else math.nan
    if all(part.histogram for part in parts):
        from .ranks import pooled_auc

        return pooled_auc([part.histogram for part in parts]).value
    if parts[0].overall is None and any(part.ticket is not None for part in parts):
        raise Error("these scores hold an AUC that is not pooled. Pass them through `await self.pool(scores)` first")
    return math.nan if parts[0].overall is None else parts[0].overall


def weighted_mean(pairs: list[tuple[float, float]]) -> float:
    """The weighted mean of the finite values in (weight, value) pairs. NaN if there are none, or it could overflow."""
    pairs = [(count, value) for count, value in pairs if math.isfinite(value)]
    if not pairs or not all(math.isfinite(count * value * len(pairs)) for count, value in pairs):
        return math.nan
    return math.fsum(count * value for count, value in pairs) / sum(count for count, _ in pairs)
