"""How often each site has interrupted a job since its last commit, and when a suspended site is tried again.

A setback is a restart, a return from silence, or a fault of the site's machine. Each may cost a view, and a new view
gives the job a whole `progress_timeout`. So these limits keep a job from running for ever without a commit.
"""

import math
from collections.abc import Callable, Container

from ..commit_ledger import CommitLedger

MAX_SETBACKS = 3  # without a commit, of a site that the workflow can do without
MAX_SETBACKS_IF_NEEDED = 10  # of one that it cannot, or of the server


class Setbacks:
    """The count of each participant's setbacks, and the pauses of the suspended ones.

    The counts are in the ledger, so they outlast the server's process. A pause does not: a restarted server tries all
    sites. Each suspended site is tried at most once between two commits.
    """

    def __init__(self, ledger: CommitLedger) -> None:
        self._ledger = ledger
        self._pause_ends: dict[str, float] = {}
        self._tried_since_commit: set[str] = set()
        self._ever_paused: set[str] = set()

    def count(self, site: str) -> int:
        return self._ledger.restarts.get(site, 0)

    def repeated(self, matters: Callable[[str], bool]) -> dict[str, str]:
        """The participants that keep interrupting the job, in words. Between two setbacks, nothing else shows them."""
        return {
            site: f"it has interrupted the job {count} times without a commit"
            for site, count in self._ledger.restarts.items()
            if count > 1 and matters(site)
        }

    def committed(self, absent: Container[str]) -> None:
        """Take note of a commit. It clears the count of every site that was not absent from it."""
        self._ledger.restarts = {site: count for site, count in self._ledger.restarts.items() if site in absent}
        self._tried_since_commit.clear()

    def pause(self, site: str, now: float, shortest: float) -> None:
        """Begin a site's pause. It doubles with each setback, up to eight times the `shortest`."""
        count = min(self.count(site), MAX_SETBACKS + 1)
        self._ledger.restarts[site] = count  # the tries that follow cost no commit, and so must not fail the job
        self._pause_ends[site] = now + shortest * 2 ** (count - 1)
        self._ever_paused.add(site)

    def was_paused(self, site: str) -> bool:
        return site in self._ever_paused

    def end_pause(self, site: str) -> None:
        if self._pause_ends.pop(site, None) is not None:
            self._tried_since_commit.add(site)

    def may_be_tried(self, by: float = math.inf) -> list[str]:
        """The suspended sites that have not been tried since the last commit, and whose pause is over `by` then."""
        return [site for site, end in self._pause_ends.items() if end <= by and site not in self._tried_since_commit]

    @property
    def deadline(self) -> float:
        """When the next site is to be tried."""
        return min((self._pause_ends[site] for site in self.may_be_tried()), default=math.inf)
