"""Giving a workflow that trains alone its own import of the job's modules, in an executor's process.

A module's variables may hold an optimizer or a network, which must not pass between training alone and together.
"""

import sys
from types import ModuleType

from ..execution.calls import Call
from ..execution.loaded_job import LoadedJob


class JobModules:
    """The job's modules in `sys.modules`, and those that are set aside while other workflows run."""

    def __init__(self, job: LoadedJob) -> None:
        self._job = job
        self._entered: int | None = None
        self._has_run = False
        self._joint: dict[str, ModuleType] = {}

    def enter(self, call: Call) -> None:
        """Put the modules for that call in place. Those that are not there yet are imported when they are needed."""
        if not call.is_of_a_workflow:
            return
        alone = self._job.alone_index(call.workflow)
        if self._has_run and alone != self._entered:
            own = self._job.own_modules()
            for name in own:
                del sys.modules[name]
            if self._entered is None:
                self._joint = own
            elif alone is None:
                sys.modules.update(self._joint)
        self._entered = alone
        self._has_run = True
