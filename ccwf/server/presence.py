"""The comings and goings of the sites' daemons, for the server's log, its audit trail and `check_status`."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from ..errors import NotAuthorized
from ..job_store.store import Store, StoreError
from ..logs import log
from .refusal_audit import RefusalAudit
from .standbys import DaemonsOfKit, Entry

SILENCE = 10.0  # a site's daemon pings every 2 s, so one that is silent for this long is not connected


class Presence:
    """The server's record of which daemon speaks for each site, and of since when a site is away.

    `silence` gives the seconds since a site's control connection was last heard, or infinity if it has none. `is_open`
    says whether any connection of its daemon still stands.
    """

    def __init__(
        self, store: Store, refusals: RefusalAudit, silence: Callable[[str], float], is_open: Callable[[str], bool]
    ) -> None:
        self._store = store
        self._refusals = refusals
        self._silence = silence
        self._is_open = is_open
        self._loop = asyncio.get_running_loop()
        self.on_lost: Callable[[str], None] = lambda site: None
        """Called soon after a site is found to be away."""
        self.on_returned: Callable[[str], None] = lambda site: None
        """Called soon after a site is there for the first time, or again."""
        self._watches: dict[str, asyncio.TimerHandle] = {}  # of each site that is here
        self._here_since: dict[str, float] = {}
        self._away_since: dict[str, float] = {}
        self._daemons: dict[str, DaemonsOfKit] = {}
        for site, away_since, standbys in store.presence():
            self._daemons[site] = DaemonsOfKit(standbys)
            self._away_since[site] = away_since or time.time()
            if away_since is None:  # the last server was killed, so this is the first moment that is sure
                self._save(site)

    def greet(self, site: str, daemon: str, address: str) -> None:
        """Let a daemon speak for the site. Raises NotAuthorized if another one does."""
        daemons = self._daemons.setdefault(site, DaemonsOfKit())
        before = daemons.admitted
        is_standby = daemon in daemons.standbys()
        now = self._loop.time()
        entry = daemons.greet(daemon, address, now, heard=now - self._silence(site), is_open=self._is_open(site))
        if entry is Entry.ADMITTED:
            if before not in (None, daemon):
                self.note_lost(site, "another daemon has taken its place" if is_standby else "its daemon has restarted")
            return
        if entry is Entry.FOUND_TO_BE_STANDBY:
            outcome = f"the one at {daemons.address} stays, and the one at {address} waits"
            self._refusals.add(site, "connect", "", f"two daemons run with this kit: {outcome}")
            self._save(site)
        first = f"the daemon at {daemons.address}" if daemons.address else "another daemon"
        raise NotAuthorized(f"{first} uses this kit too, and this one gets in only when that one has gone")

    def note_here(self, site: str) -> None:
        """Take note that the site has announced itself, or is heard."""
        if site in self._watches:
            return
        self._watches[site] = self._loop.call_later(SILENCE, self._check, site)
        self._here_since[site] = time.time()
        since = self._away_since.pop(site, None)
        away = None if since is None else round(max(0, time.time() - since), 1)
        fields = {"site": site, "address": self.address(site), "seconds_away": away}
        log.info("%s is connected", site, kind="site_connected", **fields)
        self._save(site)
        self._loop.call_soon(self.on_returned, site)

    def note_lost(self, site: str, reason: str | None = None) -> None:
        """Take note that the site is away, unless that is known. By default the reason is its connection."""
        if (watch := self._watches.pop(site, None)) is None:
            return
        watch.cancel()
        self._away_since[site] = self._last_heard(site)
        log.warning("%s is away: %s", site, reason or self._cause(site), kind="site_disconnected", site=site)
        self._save(site)
        self._loop.call_soon(self.on_lost, site)

    def here_since(self, site: str) -> float | None:
        """The Unix time at which a site that is connected last came, or came back."""
        return self._here_since[site] if site in self._watches else None

    def away_since(self, site: str) -> float | None:
        """The Unix time at which a site that is not connected was last heard, or None if it never was."""
        return self._away_since.get(site)

    def address(self, site: str) -> str | None:
        return self._daemons[site].address if site in self._daemons else None

    def standby_addresses(self, site: str) -> list[str]:
        return self._daemons[site].standby_addresses(self._loop.time()) if site in self._daemons else []

    def close(self) -> None:
        """Store when each site was last heard, for the next server to tell if the site does not return."""
        while self._watches:
            site, watch = self._watches.popitem()
            watch.cancel()
            self._away_since[site] = self._last_heard(site)
            with suppress(StoreError):  # which may be why the server stops
                self._save(site)

    def _check(self, site: str) -> None:
        if (left := SILENCE - self._silence(site)) > 0:
            self._watches[site] = self._loop.call_later(left, self._check, site)
        else:
            self.note_lost(site)

    def _cause(self, site: str) -> str:
        is_silent = self._silence(site) >= SILENCE and self._is_open(site)
        return f"it has been silent for {SILENCE:g} s" if is_silent else "its connection was closed"

    def _last_heard(self, site: str) -> float:
        silence = self._silence(site)
        return time.time() - (0 if math.isinf(silence) else silence)

    def _save(self, site: str) -> None:
        standbys = self._daemons[site].standbys() if site in self._daemons else []
        self._store.set_presence(site, self._away_since.get(site), standbys)
