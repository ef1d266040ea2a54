"""The server's part of `stop_job`.

The server only notes the request, and passes it on. Whoever commits the next model makes that commit final
(`Checkpoints.commit`). By the time that a commit reaches the server, the sites would have begun the next round.
"""

import time

from ..protocol.events import Notice
from .commit_ledger import CommitLedger


def note_stop(ledger: CommitLedger, by: str) -> list[Notice]:
    """Enter the request of that admin in the ledger. Returns the events to store with it."""
    if ledger.stopping or ledger.outcome is not None:
        return []
    ledger.stopping = True
    return [Notice(time.time(), "stop_requested", None, None, f"by {by}; the training ends at its next commit")]
