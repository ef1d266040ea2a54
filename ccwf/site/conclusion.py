"""How a site knows by itself that a workflow is over, so that no server can have it run again.

A server can withhold the news that a job has ended. It cannot withhold a closing view, since no workflow completes
without one.
"""

from typing import TypeAlias

from msgspec import Struct, field

from ..errors import NotAuthorized
from ..protocol.messages import CheckpointRef, View

SERVER_IS_BEHIND = "the server has forgotten part of the job, as it does when it is restored from a backup"
USE_NEWEST_MODEL = "download_job gives the sites' newest model, and submit --from starts from it"
FINISHED_HERE = f"it has finished here, and no admin has signed a resume. So {SERVER_IS_BEHIND} ({USE_NEWEST_MODEL})"
_ViewAndRound: TypeAlias = tuple[int, int]


class Conclusion(Struct, omit_defaults=True):
    """The latest workflow whose closing view a site has taken, and the commit of each result that the view named."""

    workflow: int
    results: dict[str, _ViewAndRound] = {}
    # The `job.json` of a job that ran with a job store of format 2 has these two in place of `results`.
    _last: _ViewAndRound | None = field(default=None, name="last")
    _best: _ViewAndRound | None = field(default=None, name="best")

    def __post_init__(self) -> None:
        self.results |= {name: commit for name, commit in (("last", self._last), ("best", self._best)) if commit}
        self._last = None
        self._best = None

    def allows(self, name: str, workflow: int, checkpoint: CheckpointRef) -> bool:
        """Whether that workflow's commit can still become the job's result of that name."""
        if workflow != self.workflow:
            return workflow > self.workflow
        return self.results.get(name) == (checkpoint.view, checkpoint.round)


def after_view(known: Conclusion | None, view: View) -> Conclusion | None:
    """What a site knows once it has taken `view`. Raises NotAuthorized if the view goes back on a conclusion.

    The same closing view may come again, as it does when the server or a site restarts while results are written.
    """
    told = None
    if view.closing:
        commits = {name: (checkpoint.view, checkpoint.round) for name, checkpoint in view.results.items()}
        told = Conclusion(view.workflow, commits)
    if known is not None and view.workflow <= known.workflow and told != known:
        raise NotAuthorized(FINISHED_HERE)
    return told or known
