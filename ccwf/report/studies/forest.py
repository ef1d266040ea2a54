"""A forest plot, as one small SVG for each row of a table. So it lines up with the rows at any width and on paper."""

import math
from collections.abc import Sequence

from .exhibits import ForestLine

_MARGIN = 9  # percent of the width at each end, for the outer labels
_STEPS = 3  # between the ticks of a plain axis, before its ends are rounded outwards
_ENDS = (
    (0.999, 1.001),
    (0.99, 1.01),
    (0.95, 1.05),
    (0.9, 1.1),
    (0.8, 1.25),
    (0.67, 1.5),
    (0.5, 2),
    (0.25, 4),
    (0.1, 10),
    (0.05, 20),
    (0.01, 100),
    (0.001, 1000),
)
"""The ratios at which an axis may begin and end. An interval that goes beyond the last ends in an arrow."""


class Forest:
    """The scale that a table's intervals share. It always includes "no effect", which is 0 or a ratio of 1."""

    def __init__(self, intervals: Sequence[ForestLine], of_ratios: bool) -> None:
        low = min(0, *(each.low for each in intervals))
        high = max(0, *(each.high for each in intervals))
        self._ticks = _ratio_ticks(low, high) if of_ratios else _plain_ticks(low, high)
        self._low, self._high = min(self._ticks), max(self._ticks)

    def row(self, interval: ForestLine | None) -> str:
        shapes = [f'<line class="null" x1="{self._x(0)}" x2="{self._x(0)}" y2="100%"/>']
        if interval:
            shapes.append(f'<line x1="{self._x(interval.low)}" x2="{self._x(interval.high)}" y1="50%" y2="50%"/>')
            if self._low <= interval.estimate <= self._high:
                shapes.append(self._shape(interval.estimate, "M-3.5 -3.5h7v7h-7z", "estimate"))
            if interval.low < self._low:
                shapes.append(self._shape(self._low, "M-3 0l7 -4v8z", "beyond"))
            if interval.high > self._high:
                shapes.append(self._shape(self._high, "M3 0l-7 -4v8z", "beyond"))
        return f'<svg aria-hidden="true">{"".join(shapes)}</svg>'

    def axis(self) -> str:
        shapes = [f'<line x1="{self._x(self._low)}" x2="{self._x(self._high)}" y1="1" y2="1"/>']
        for place, text in self._ticks.items():
            x = self._x(place)
            shapes.append(f'<line x1="{x}" x2="{x}" y2="5"/><text x="{x}" y="16">{text}</text>')
        return f'<svg class="axis" aria-hidden="true">{"".join(shapes)}</svg>'

    def _shape(self, place: float, path: str, style: str) -> str:
        return f'<svg class="{style}" x="{self._x(place)}" y="50%"><path d="{path}"/></svg>'

    def _x(self, place: float) -> str:
        share = min(1, max(0, (place - self._low) / (self._high - self._low)))
        return f"{_MARGIN + share * (100 - 2 * _MARGIN):.2f}%"


def _ratio_ticks(low: float, high: float) -> dict[float, str]:
    """Round ratios by their logarithms: 1, both ends, and those between them whose labels have room."""
    below, above = zip(*_ENDS, strict=True)
    room = (min(high, math.log(above[-1])) - max(low, math.log(below[-1]))) / 5
    first = next((ratio for ratio in below if math.log(ratio) <= min(low, -room)), below[-1])
    last = next((ratio for ratio in above if math.log(ratio) >= max(high, room)), above[-1])
    ticks = {math.log(ratio): f"{ratio:g}" for ratio in (first, 1, last)}
    for ratio in (0.1, 10, 0.5, 2, 0.25, 4):
        if first < ratio < last and all(abs(math.log(ratio) - tick) > math.log(last / first) / 4.5 for tick in ticks):
            ticks[math.log(ratio)] = f"{ratio:g}"
    return ticks


def _plain_ticks(low: float, high: float) -> dict[float, str]:
    """Multiples of a round step, from `low` or below to `high` or above."""
    least = (high - low) / _STEPS or 1
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    numbers = range(math.floor(low / step), max(math.ceil(high / step), math.floor(low / step) + 1) + 1)
    return {number * step: f"{number * step:g}" for number in numbers}
