"""What the workflow of an integration may use of the job process that it runs in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..sandbox.commands import PythonCommand
from .disclosure import Disclosure
from .loaded_job import LoadedJob

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class SiteProcess:
    """One site's job process, for a workflow that runs a program which cannot go back to a checkpoint.

    Such a workflow keeps objects from view to view, and so has to recover by itself. No other needs this.
    """

    job: LoadedJob
    directory: Path
    """The site's folder of the job."""
    disclosure: Disclosure
    python_command: Callable[[], PythonCommand]
    """Gives the way to start one more process for the job's code, as the site's settings say. It takes a moment."""
    can_restart: bool
    """False where all sites share one process, so that none is ever lost alone."""
    _kept: dict[type, Any] = field(default_factory=dict)

    def keep(self, kind: type[T], make: Callable[[], T]) -> T:
        """Return this process's one object of that kind, which the first call makes."""
        if kind not in self._kept:
            self._kept[kind] = make()
        kept: T = self._kept[kind]
        return kept
