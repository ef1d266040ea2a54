"""Who is let in with a site's kit, and what the server says of a site that goes and comes."""

import asyncio
import logging
import math
from contextlib import ExitStack, closing, suppress

import pytest

from ccwf.errors import NotAuthorized
from ccwf.job_store.store import Store
from ccwf.logs.routing import route_logs
from ccwf.server import presence, standbys
from ccwf.server.presence import SILENCE, Presence
from ccwf.server.refusal_audit import RefusalAudit
from tests.support.clock import on_fake_clock

EPOCH = 1_000_000


def now():
    return asyncio.get_running_loop().time()


class Hub(ExitStack):
    """A server's `Presence` with the one site north. A daemon's address is its name with a port."""

    def __init__(self, directory):
        super().__init__()
        self.lines = []
        self.enter_context(route_logs(self._log, logging.INFO))
        self.store = self.enter_context(closing(Store(directory / "jobs.db")))
        self.start()

    def _log(self, level, event, fields):
        self.lines.append(fields | {"event": event})

    def start(self):
        self.connected = None
        self.heard = -math.inf
        self.presence = Presence(
            self.store, RefusalAudit(self.store), lambda site: now() - self.heard, lambda site: bool(self.connected)
        )

    def dial(self, daemon):
        with suppress(NotAuthorized):
            self.presence.greet("north", daemon, f"{daemon}:1")
            self.connected = daemon
            self.heard = now()
            self.presence.note_here("north")

    async def run(self, seconds, *daemons):
        """Have each daemon ping every 2 s if it is connected, and else dial."""
        for _ in range(seconds // 2):
            for daemon in daemons:
                await asyncio.sleep(2 / len(daemons))
                if daemon == self.connected:
                    self.heard = now()
                else:
                    self.dial(daemon)

    def kinds(self):
        return [fields["kind"] for fields in self.lines if "kind" in fields]


@pytest.fixture
def open_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(presence, "time", type("Clock", (), {"time": staticmethod(lambda: EPOCH + now())}))
    return lambda: Hub(tmp_path)


@on_fake_clock
async def test_the_first_daemon_stays_and_the_audit_trail_names_both_once(open_hub):
    with open_hub() as hub:
        await hub.run(600, "first", "clone")
        assert (hub.connected, hub.kinds()) == ("first", ["site_connected"])
        assert (hub.presence.address("north"), hub.presence.standby_addresses("north")) == ("first:1", ["clone:1"])
        [entry] = hub.store.audit_trail(100)
        assert "the one at first:1 stays, and the one at clone:1 waits" in entry.outcome
        await hub.run(10, "first")
        assert hub.presence.standby_addresses("north") == []


@on_fake_clock
async def test_a_restarted_daemon_enters_at_once_and_before_a_standby(open_hub):
    with open_hub() as hub:
        await hub.run(10, "first", "clone")
        hub.connected = None
        await hub.run(6, "clone")
        hub.dial("restarted")
        assert hub.connected == "restarted"
        assert hub.lines[-2]["event"] == "north is away: its daemon has restarted"
        assert hub.kinds() == ["site_connected", "site_disconnected", "site_connected"]


@on_fake_clock
async def test_a_daemon_that_has_moved_enters_within_seconds_and_is_no_standby(open_hub):
    with open_hub() as hub:
        await hub.run(10, "first")
        await hub.run(6, "moved")  # the first one's machine is gone, and has closed nothing
        assert hub.connected == "moved"
        assert hub.store.audit_trail(100) == []


@pytest.mark.parametrize("has_closed", [True, False])
@on_fake_clock
async def test_the_standby_enters_when_the_first_has_gone_and_then_stays(open_hub, has_closed):
    with open_hub() as hub:
        await hub.run(10, "first", "clone")
        hub.connected = None if has_closed else "first"
        await hub.run(12, "clone")
        assert hub.connected == "clone"
        await hub.run(60, "first", "clone")
        assert (hub.connected, hub.presence.standby_addresses("north")) == ("clone", ["first:1"])


@pytest.mark.parametrize("restarts", [True, False])
@on_fake_clock
async def test_a_standby_gains_nothing_by_dialling_first_after_an_outage_of_the_server(open_hub, restarts):
    with open_hub() as hub:
        await hub.run(10, "first", "clone")
        hub.connected = None
        if restarts:
            hub.presence.close()
            hub.start()
        await asyncio.sleep(60)
        await hub.run(6, "clone")
        await hub.run(60, "clone", "first")
        assert hub.connected == "first"


@on_fake_clock
async def test_a_loop_of_new_daemons_takes_no_more_memory(open_hub):
    with open_hub() as hub:
        for number in range(3 * standbys.MAX_REFUSED):
            await hub.run(4, "first", f"clone {number}")
        [(_, _, stored)] = hub.store.presence()
        assert len(stored) == standbys.MAX_REFUSED


@on_fake_clock
async def test_a_silent_site_is_logged_once_and_so_is_its_return(open_hub):
    with open_hub() as hub:
        lost = []
        hub.presence.on_lost = lost.append
        await hub.run(60, "first")
        await asyncio.sleep(SILENCE + 0.1)
        assert lost == ["north"]
        await asyncio.sleep(100 - SILENCE - 0.1)
        assert (hub.presence.away_since("north"), hub.presence.here_since("north")) == (EPOCH + 60, None)
        hub.dial("first")
        assert hub.presence.here_since("north") == pytest.approx(EPOCH + 160, abs=1e-3)
        assert hub.kinds() == ["site_connected", "site_disconnected", "site_connected"]
        assert (hub.lines[-1]["site"], hub.lines[-1]["seconds_away"]) == ("north", 100)


@on_fake_clock
async def test_the_next_server_knows_since_when_a_site_is_away(open_hub):
    with open_hub() as hub:
        assert hub.presence.away_since("north") is None
        await hub.run(10, "first")
        hub.presence.close()
        await asyncio.sleep(100)
        hub.start()
        assert hub.presence.away_since("north") == EPOCH + 10
        hub.dial("first")
        for _ in range(2):  # a server that is killed leaves only the next one's start to go by
            hub.start()
            assert hub.presence.away_since("north") == EPOCH + 110
            await asyncio.sleep(1)
