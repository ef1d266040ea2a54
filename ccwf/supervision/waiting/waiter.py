"""The shell around the rules in `rules.py`: the clock, the store, and the sites' word that they are back."""

import asyncio
from collections.abc import Callable, Container
from contextlib import suppress

from msgspec import structs

from ...protocol.events import SITES_BACK, WAITING_FOR_SITES, Failure, Notice
from ...protocol.order import Order
from ..commit_ledger import CommitLedger
from ..driver import Journal, RunWorkflows
from .rules import SiteWait, after_failure, after_restart, given_up, in_words, missing

NO_WORD = "no answer since the job began to wait"


class SiteWaiter:
    """One job's waits for sites that are away. Each lasts until `go_on` or `end`, or until the job's time is up.

    It does not go on by itself, since the job has given up its places. Its owner hears of each change by `on_change`,
    and calls `go_on` when there is room. `send_pause` sends a site `Pause` in a new session, and a site is back once
    it has answered that. `clock` gives the Unix time.
    """

    def __init__(
        self,
        order: Order,
        ledger: CommitLedger,
        journal: Journal,
        send_pause: Callable[[str], None],
        clock: Callable[[], float],
    ) -> None:
        self._sites = order.sites
        self._limit = order.wait_for_sites_in_force
        self._ledger = ledger
        self._journal = journal
        self._send_pause = send_pause
        self._clock = clock
        self.on_change: Callable[[], None] = lambda: None
        self._unanswered = set(order.sites)
        self._is_delayed = False
        self._ending: Failure | None = None
        self._changed = asyncio.Event()

    @property
    def is_waiting(self) -> bool:
        return self._ledger.is_waiting and self._ledger.outcome is None

    @property
    def is_ready(self) -> bool:
        """Whether the job waits for nothing but its places."""
        return self._is_open and not self._is_delayed and self.can_do_without(self._unanswered)

    def can_do_without(self, sites: Container[str]) -> bool:
        return not missing(self._wait.needs, sites)

    def obstacle(self, site: str) -> str | None:
        """Why the waiting job cannot count on the site now."""
        if site in self._unanswered:
            return NO_WORD
        return f"back, but the job leaves {self._wait.delay:g} s between its tries" if self._is_delayed else None

    async def keep_trying(self, run_workflows: RunWorkflows) -> Failure | None:
        """Run the job, with a wait after each failure that allows one. Returns the failure that ends it, if any."""
        if self.is_waiting:  # the last server stopped meanwhile
            until = after_restart(self._wait, limit=self._limit, now=self._clock())
            if ending := await self._wait_for_sites(until):
                return ending
        while (finish := await run_workflows()).failure is not None:
            now = self._clock()
            wait = after_failure(self._ledger.wait, finish.failure, finish.needs, limit=self._limit, now=now)
            if isinstance(wait, Failure):
                return wait
            self._ledger.wait = wait
            self._unanswered.update(self._sites)
            self._announce(WAITING_FOR_SITES, wait.failure.site, in_words(wait, now))
            if ending := await self._wait_for_sites(wait.until):
                return ending
        return None

    def go_on(self) -> None:
        if self._is_open:
            self._ledger.end_wait()
            self._announce(SITES_BACK, None, "the job goes on from the last commit")
            self._changed.set()

    def end(self, failure: Failure) -> None:
        """End the present wait with this failure, or else the next one."""
        self._ending = self._ending or failure
        self._changed.set()

    def answered(self, site: str) -> None:
        self._unanswered.discard(site)
        self._note_change()

    def ask_again(self, site: str) -> None:
        """Take back a site's answer, since it has gone away again or its daemon has restarted."""
        if self.is_waiting and site in self._sites:
            self._unanswered.add(site)
            self._send_pause(site)
            self._note_change()

    @property
    def _wait(self) -> SiteWait:
        assert self._ledger.wait is not None
        return self._ledger.wait

    @property
    def _is_open(self) -> bool:
        return self.is_waiting and self._ending is None

    async def _wait_for_sites(self, until: float) -> Failure | None:
        """Return None when the job may go on, or else the failure that ends it."""
        wait = self._wait
        self._is_delayed = self._clock() < wait.not_before
        for site in self._sites:
            self._send_pause(site)
        self.on_change()
        if self._is_delayed:
            await self._sleep(min(wait.not_before - self._clock(), wait.delay))  # the clock may have been set back
            self._is_delayed = False
            self._note_change()
        await self._sleep(until - self._clock())
        while self.is_ready:  # the time is up, but the job keeps its turn in the queue for as long as its sites stay
            await self._next_change()
        if self._ending is not None:
            return structs.replace(self._ending, workflow=wait.failure.workflow, round=wait.failure.round)
        return given_up(wait, missing(wait.needs, self._unanswered), self._limit) if self.is_waiting else None

    async def _sleep(self, seconds: float) -> None:
        """Return after that time, or as soon as the wait is over."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._is_open:
                    await self._next_change()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _note_change(self) -> None:
        if self._is_open:
            self._changed.set()
            self.on_change()

    def _announce(self, kind: str, site: str | None, detail: str) -> None:
        self._journal([Notice(self._clock(), kind, site, self._wait.failure.round, detail)], self._ledger)
