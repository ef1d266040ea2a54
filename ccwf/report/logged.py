"""The values that a job's code has logged. There may be millions, so they are held compactly until they are needed."""

import sys
from array import array
from collections.abc import Container, Iterator

from ..protocol.events import Logged
from .schema import LoggedEntry, as_number


class _Run:
    """What one run of one task has logged, in order."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.count = 0  # the number of the latest value within the run
        self.names: list[str] = []
        self.values = array("d")
        self.steps: list[int | None] = []


class LoggedValues:
    """The logged values of each task. A task that is run again after a fault replaces those of its earlier run."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, str, int, str], _Run] = {}

    def add(self, event: Logged) -> None:
        task = (event.site, event.workflow, event.round, event._task)
        run = self._runs.get(task)
        if run is None or run.number != event._run:
            self._runs.pop(task, None)  # so that the new run is listed last, and not in the old one's place
            run = _Run(event._run)
            self._runs[task] = run
        if 0 < event._number <= run.count:  # sent again to a restarted server, which had stored it
            return
        run.count = event._number
        run.names.append(sys.intern(event.name))
        run.values.append(event.value)
        run.steps.append(event.step)

    def forget(self, workflows: Container[str]) -> None:
        self._runs = {task: run for task, run in self._runs.items() if task[1] not in workflows}

    def entries(self) -> Iterator[LoggedEntry]:
        """The values, task by task in the order in which the tasks ran."""
        for (site, workflow, round, _), run in self._runs.items():
            for name, value, step in zip(run.names, run.values, run.steps, strict=True):
                yield LoggedEntry(site, workflow, round, name, as_number(value), step)
