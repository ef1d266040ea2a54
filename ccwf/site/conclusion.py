"""How a site knows by itself that a workflow is over, so that no server can have it run again.

The server's word that a job has ended can be withheld. A closing view cannot, since no workflow completes without one.
"""

from msgspec import Struct

from ..errors import NotAuthorized
from ..protocol.messages import CheckpointRef, View

FINISHED_HERE = "it has finished here, and no admin has signed a resume"


class Conclusion(Struct, frozen=True):
    """The latest workflow whose closing view a site has taken, and the view and round of each model that it named."""

    workflow: int
    last: tuple[int, int] | None
    best: tuple[int, int] | None

    def allows(self, which: str, workflow: int, kept: CheckpointRef) -> bool:
        """Whether that workflow's commit can still become the job's `last` or `best`."""
        named = self.last if which == "last" else self.best
        return workflow > self.workflow or (workflow, _point(kept)) == (self.workflow, named)


def after_view(known: Conclusion | None, view: View) -> Conclusion | None:
    """What a site knows once it has taken `view`. Raises NotAuthorized if the view goes back on a conclusion.

    The same closing view may come again, as it does when the server or a site restarts while models are written.
    """
    told = Conclusion(view.workflow, _point(view.last), _point(view.best)) if view.closing else None
    if known is not None and view.workflow <= known.workflow and told != known:
        raise NotAuthorized(FINISHED_HERE)
    return told or known


def _point(kept: CheckpointRef | None) -> tuple[int, int] | None:
    return None if kept is None else (kept.view, kept.round)
