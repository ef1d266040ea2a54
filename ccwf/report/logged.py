"""The values that a job's code has logged. There may be millions, so they are held compactly until they are needed."""

import math
import sys
from array import array
from collections.abc import Iterator
from typing import Any

from ..protocol.events import Logged


class _Run:
    """What one run of one task has logged, in order."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.last = 0  # the highest number of a value
        self.names: list[str] = []
        self.values = array("d")
        self.steps: list[int | None] = []


class LoggedValues:
    """Holds each task's values. A task that is run again after a fault replaces those of its earlier run."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, str, int, str], _Run] = {}

    def add(self, event: Logged) -> None:
        task = (event.site, event.workflow, event.round, event._task)
        run = self._runs.get(task)
        if run is None or run.number != event._run:
            self._runs.pop(task, None)  # so that the new run stands where it happened
            run = self._runs[task] = _Run(event._run)
        if 0 < event._number <= run.last:  # sent again to a restarted server, which had stored it
            return
        run.last = event._number
        run.names.append(sys.intern(event.name))
        run.values.append(event.value)
        run.steps.append(event.step)

    def entries(self) -> Iterator[dict[str, Any]]:
        """As result.json lists them."""
        for (site, workflow, round, _), run in self._runs.items():
            for name, value, step in zip(run.names, run.values, run.steps, strict=True):
                number = value if math.isfinite(value) else None
                yield {"site": site, "workflow": workflow, "round": round, "name": name, "value": number, "step": step}
