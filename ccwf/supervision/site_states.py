"""Who is there, in one workflow."""

from ..protocol.plan import Plan


class SiteStates:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.live: dict[str, None] = {}  # in the current view, in the job's order
        self.ready: set[str] = set()  # those that the next view will have
        self.rejoining: set[str] = set()  # live, but restarted and not configured again yet
        self.silent: set[str] = set()  # lost, but welcome back
        self.gone: set[str] = set()
        self.dead: set[str] = set()  # sites of the job that take no part here, and whose process is gone
        self.absent = dict.fromkeys(plan.participants, "it was not configured in time")
        self._configured: set[str] = set()

    @property
    def left(self) -> int:
        return len(self._plan.participants) - len(self.silent) - len(self.gone)

    @property
    def quorate(self) -> bool:
        return len(self.ready) >= self._plan.quorum

    def counts(self, site: str) -> bool:
        return site not in self.silent and site not in self.gone

    def configure(self, site: str) -> None:
        self._configured.add(site)
        self.rejoining.discard(site)
        if self.counts(site):
            self.ready.add(site)

    def restart(self, site: str) -> None:
        self._configured.discard(site)
        self.ready.discard(site)
        if site in self.live and self.counts(site):
            self.rejoining.add(site)

    def lose(self, site: str, reason: str, for_good: bool) -> None:
        for group in (self.ready, self.rejoining, self.silent):
            group.discard(site)
        (self.gone if for_good else self.silent).add(site)
        self.absent[site] = reason

    def hear(self, site: str) -> bool:
        """Whether that was news."""
        if site not in self.silent:
            return False
        self.silent.remove(site)
        if site in self._configured:
            self.ready.add(site)
        return True

    def begin_view(self) -> None:
        self.live = {site: None for site in self._plan.participants if site in self.ready}
        self.absent = {site: reason for site, reason in self.absent.items() if site not in self.live}
