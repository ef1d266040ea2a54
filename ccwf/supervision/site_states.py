"""The state of each participant of a workflow, and what changes it."""

from collections import Counter
from collections.abc import Collection
from enum import Enum, auto

from ..protocol.plan import Plan
from .transitions import next_state


class SiteState(Enum):
    """Whether a participant can be in the next view, and if not, why."""

    CONFIGURING = auto()  # it has not answered the config task yet
    READY = auto()
    REJOINING = auto()  # like CONFIGURING, but it has restarted while it was live, so the next view waits for it
    SILENT = auto()  # lost, and ready again as soon as it is heard
    SILENT_UNCONFIGURED = auto()  # lost before it answered the config task
    SUSPENDED = auto()  # lost by a fault of its machine, until it is tried again with a new job process
    GONE = auto()  # lost for the rest of the workflow


class SiteChange(Enum):
    """What can happen to a participant."""

    CONFIGURED = auto()
    RESTARTED = auto()  # while it was not in the current view
    RESTARTED_WHILE_LIVE = auto()
    FELL_SILENT = auto()
    RETURNED = auto()
    SUSPENDED = auto()
    RETRIED = auto()
    DROPPED = auto()


SITE_TRANSITIONS: dict[SiteState, dict[SiteChange, SiteState]] = {
    SiteState.CONFIGURING: {
        SiteChange.CONFIGURED: SiteState.READY,
        SiteChange.RESTARTED: SiteState.CONFIGURING,
        SiteChange.RESTARTED_WHILE_LIVE: SiteState.REJOINING,
        SiteChange.FELL_SILENT: SiteState.SILENT_UNCONFIGURED,
        SiteChange.SUSPENDED: SiteState.SUSPENDED,
        SiteChange.DROPPED: SiteState.GONE,
    },
    SiteState.READY: {
        SiteChange.CONFIGURED: SiteState.READY,
        SiteChange.RESTARTED: SiteState.CONFIGURING,
        SiteChange.RESTARTED_WHILE_LIVE: SiteState.REJOINING,
        SiteChange.FELL_SILENT: SiteState.SILENT,
        SiteChange.SUSPENDED: SiteState.SUSPENDED,
        SiteChange.DROPPED: SiteState.GONE,
    },
    SiteState.REJOINING: {
        SiteChange.CONFIGURED: SiteState.READY,
        SiteChange.RESTARTED_WHILE_LIVE: SiteState.REJOINING,
        SiteChange.FELL_SILENT: SiteState.SILENT_UNCONFIGURED,
        SiteChange.SUSPENDED: SiteState.SUSPENDED,
        SiteChange.DROPPED: SiteState.GONE,
    },
    # A lost site can still become configured: the server's hook may accept its reply only after it was lost.
    SiteState.SILENT: {
        SiteChange.CONFIGURED: SiteState.SILENT,
        SiteChange.RETURNED: SiteState.READY,
        SiteChange.SUSPENDED: SiteState.SUSPENDED,
        SiteChange.DROPPED: SiteState.GONE,
    },
    SiteState.SILENT_UNCONFIGURED: {
        SiteChange.CONFIGURED: SiteState.SILENT,
        SiteChange.RETURNED: SiteState.CONFIGURING,
        SiteChange.SUSPENDED: SiteState.SUSPENDED,
        SiteChange.DROPPED: SiteState.GONE,
    },
    SiteState.SUSPENDED: {
        SiteChange.CONFIGURED: SiteState.SUSPENDED,
        SiteChange.RETRIED: SiteState.CONFIGURING,
        SiteChange.DROPPED: SiteState.GONE,
    },
    SiteState.GONE: {
        SiteChange.CONFIGURED: SiteState.GONE,
        SiteChange.DROPPED: SiteState.GONE,
    },
}
_SILENT = (SiteState.SILENT, SiteState.SILENT_UNCONFIGURED)
_LOST = (*_SILENT, SiteState.SUSPENDED, SiteState.GONE)


class SiteStates:
    """The one state of each participant, and who is in the current view.

    The two are independent: a site that is lost stays live until the next view leaves it out. The sites in each state
    are counted as they change, so that no message costs a pass over thousands of sites.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._states = dict.fromkeys(plan.participants, SiteState.CONFIGURING)
        self.counts = Counter(self._states.values())
        self.live: dict[str, None] = {}
        """The sites of the latest view, in the plan's order."""
        self.absent = dict.fromkeys(plan.participants, "it was not configured in time")
        """Why a site is not in the latest view, or will not be in the next."""

    @property
    def num_ready(self) -> int:
        return self.counts[SiteState.READY]

    @property
    def num_left(self) -> int:
        """How many participants are not lost."""
        return len(self._states) - sum(self.counts[state] for state in _LOST)

    @property
    def has_quorum(self) -> bool:
        return self.num_ready >= self._plan.quorum

    @property
    def can_begin_view(self) -> bool:
        return self.has_quorum and not self.counts[SiteState.REJOINING]

    def can_spare(self, sites: Collection[str]) -> bool:
        """Whether all of these are participants that are not lost, and `min_clients` would be left without them."""
        are_left = all(site in self._states and not self.is_lost(site) for site in sites)
        return are_left and self.num_left - len(sites) >= self._plan.quorum

    def unready(self) -> list[str]:
        """The sites that are not lost, and have yet to answer their config task."""
        return [site for site in self._states if not self.is_ready(site) and not self.is_lost(site)]

    def is_ready(self, site: str) -> bool:
        return self._states.get(site) is SiteState.READY

    def is_silent(self, site: str) -> bool:
        return self._states.get(site) in _SILENT

    def is_suspended(self, site: str) -> bool:
        return self._states.get(site) is SiteState.SUSPENDED

    def is_gone(self, site: str) -> bool:
        return self._states.get(site) is SiteState.GONE

    def is_lost(self, site: str) -> bool:
        return self._states.get(site) in _LOST

    def in_state(self, state: SiteState) -> list[str]:
        return [site for site in self._states if self._states[site] is state]

    def change(self, site: str, change: SiteChange) -> None:
        before = self._states[site]
        after = next_state(SITE_TRANSITIONS, before, change)
        self._states[site] = after
        self.counts[before] -= 1
        self.counts[after] += 1

    def begin_view(self) -> None:
        """Make exactly the ready sites live."""
        self.live = dict.fromkeys(self.in_state(SiteState.READY))
        self.absent = {site: reason for site, reason in self.absent.items() if site not in self.live}
