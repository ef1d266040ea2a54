"""Noticing that a job's own workflow keeps state in module variables, which all sites share in the engine's process."""

import sys
from pathlib import Path
from types import ModuleType

from ...execution.loaded_job import LoadedJob
from .module_variables import digests_by_name, places_of


class SharedVariables:
    """The variables of a loaded job's modules in this process, as they were when it was made.

    A real site has such variables to itself, so a workflow that changes them would give other results here. Nothing is
    watched unless the job defines a site's half of a workflow, since no other code of the sites runs in this process.
    """

    def __init__(self, job: LoadedJob) -> None:
        own = {name: module for name, module in list(sys.modules.items()) if _is_in(job.folder, module)}
        clients = (workflow.controller.client for workflow in job.workflows)
        has_own_client = any(client and client.__module__ in own for client in clients)
        self._modules: dict[str, ModuleType] = own if has_own_client else {}
        self._digests = digests_by_name(self._modules)

    def first_changed(self) -> str | None:
        """A variable that is new or has changed, as `module.name`."""
        now = digests_by_name(self._modules)
        return next((name for name, digest in now.items() if digest != self._digests.get(name)), None)


def _is_in(folder: Path, module: object) -> bool:
    return any(Path(place).is_relative_to(folder) for place in places_of(module))
