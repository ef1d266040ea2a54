"""Renewed kits, on clocks that pass the old expiry. test_running.py has the same signals with real daemons."""

import asyncio
import datetime
import functools
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ccwf.controllers import Cyclic, FedAvg, Swarm
from ccwf.errors import ProtocolError
from ccwf.kit import renewal
from ccwf.kit.kit import open_kit
from ccwf.kit.provision import provision
from ccwf.kit.renewal import DAY, KitRenewal
from ccwf.trust import certificates, sealing
from ccwf.trust.certificates import Authority
from ccwf.trust.credentials import make_credential, renewed_card
from ccwf.trust.sealing import Keyring, Lane
from ccwf.wire import peers
from ccwf.wire.peers import SealedPeers
from tests.support.clock import on_fake_clock
from tests.support.federation import SITES, run_job
from tests.support.network import JOB

PROJECT = """\
name: hearts
valid_days: {days}
participants:
  - {{name: hub, type: server, host: {host}}}
  - {{name: a, type: site}}
"""


class Site:
    """A site's kit, as a daemon that has started on it holds it."""

    def __init__(self, folder):
        self._folder = folder
        self.provision(days=10)
        self.kit = open_kit(folder / "kits/a", "site")
        self.renewals = 0
        self.renewal = KitRenewal(self.kit, "site", self._count)

    def provision(self, days, host="hub.example.org", **options):
        (self._folder / "project.yml").write_text(PROJECT.format(days=days, host=host))
        provision(self._folder / "project.yml", self._folder / "kits", **options)

    @property
    def days_left(self):
        return round((self.kit.identity.expires - time.time()) / DAY)

    def _count(self):
        self.renewals += 1


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@on_fake_clock
async def test_a_kit_that_is_copied_in_the_last_minute_is_taken_without_a_signal(site, monkeypatch, caplog):
    loop = asyncio.get_running_loop()
    began = time.time()
    monkeypatch.setattr(renewal, "time", SimpleNamespace(time=lambda: began + loop.time()))
    monkeypatch.setattr(renewal, "LOOK_EVERY", 3600)
    watching = asyncio.create_task(site.renewal.until_expired())
    await asyncio.sleep(site.kit.identity.expires - began - 60)
    assert caplog.text.count("the certificate of a expires on") == 10
    site.provision(days=100)
    await asyncio.sleep(3600)
    assert (site.days_left, site.renewals) == (100, 1)
    assert "the certificate of a expired on" in str(await watching)
    assert round(loop.time() / DAY) == 100


def test_a_damaged_kit_is_logged_once_and_changes_nothing(site, caplog):
    (site.kit.directory / "kit.json").write_text('{"format": 1, "proj')
    site.renewal.refresh()
    site.renewal.refresh()
    assert caplog.text.count("kit.json is damaged") == 1
    assert (site.days_left, site.renewals) == (10, 0)
    site.provision(days=100)
    site.renewal.refresh()
    assert (site.days_left, site.renewals) == (100, 1)


def test_other_keys_are_not_taken(site, caplog):
    site.provision(days=100, replace=["a"])
    site.renewal.reload()
    assert "holds other keys now, which take a restart" in caplog.text
    assert (site.days_left, site.renewals) == (10, 0)


def test_with_another_server_the_certificate_is_taken_and_a_restart_is_asked_for(site, caplog):
    site.provision(days=100, host="moved.example.org")
    site.renewal.reload()
    assert "another address or key of the server now, which takes a restart" in caplog.text
    assert site.days_left == 100


class Project:
    """Identities that last ten days under a root that lasts twelve, and the calendar by which they are judged."""

    def __init__(self, monkeypatch):
        self.days_passed = 0
        calendar = SimpleNamespace(**vars(datetime))
        calendar.datetime = SimpleNamespace(
            now=lambda zone: datetime.datetime.now(zone) + datetime.timedelta(self.days_passed)
        )
        monkeypatch.setattr(certificates, "datetime", calendar)
        for module in (peers, sealing):
            monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: time.time() + self.days_passed * DAY))
        self._authority = Authority("tests", days=10)
        self._authority.renew(12)
        self.identity = functools.cache(
            lambda name: self._authority.issue("server" if name == "server" else "site", name)
        )

    def renew(self, name):
        identity = self.identity(name)
        self._authority.renew(1000)
        certificate = self._authority.certify(identity.signer, identity.key.public_key(), 100)
        identity.renew(certificate, self._authority.root)
        return certificate


@pytest.fixture
def project(monkeypatch):
    return Project(monkeypatch)


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])
def test_a_running_job_outlives_the_old_certificates_and_restarts_after_them(project, monkeypatch, workflow):
    monkeypatch.setattr("ccwf.testing.federation.identity", project.identity)
    monkeypatch.setattr("tests.support.federation.keys_cached", nullcontext)

    async def story(federation):
        await federation.committed(0)
        view = federation.ledger.view
        for name, machine in federation.machines.items():
            machine.end.renew(project.renew(name))
        await federation.committed(2)
        assert federation.ledger.view == view  # so the renewal has cost nothing
        project.days_passed = 20
        for round, name in ((4, "a"), (6, "server")):
            federation.crash(name)
            federation.start(name)
            await federation.committed(round)

    outcome = run_job(workflow(num_rounds=8), story=story, task_seconds=dict.fromkeys(SITES, 1))
    assert outcome.error is None
    assert [event["kind"] for event in outcome.events] == ["site_restarted"]


def test_a_running_process_refuses_a_card_that_arrives_after_its_certificate_has_expired(project):
    own = make_credential(project.identity("b"), JOB, "b")
    running = Keyring(own, ["a"])
    late = make_credential(project.identity("a"), JOB, "a")
    header, _ = Keyring(late, ["b"]).pair("b", own.card).seal(Lane.MESSAGES, b"", b"hello")
    project.days_passed = 11
    with pytest.raises(ProtocolError, match="the certificate of a expired"):
        running.read(Lane.MESSAGES, "a", header)


def test_the_cards_of_a_view_count_as_of_its_start(project):
    own = make_credential(project.identity("b"), JOB, "b")
    cards = [{"a": make_credential(project.identity("a"), JOB, "a").card} for _ in range(2)]

    async def run():
        with closing(SealedPeers(own, ["a", "b"], Mock(), Mock())) as running:
            running.enter(1, cards[0], private=True)
            project.days_passed = 20
            running._pair("a")
            running.enter(2, cards[1], private=True)
            with pytest.raises(ProtocolError, match="the certificate of a expired"):
                running.send("a", "topic", b"", [])

    asyncio.run(run())


def test_a_process_offers_its_key_to_later_peers_under_the_renewed_certificate(project):
    old = make_credential(project.identity("a"), JOB, "a")
    sender = Keyring(old, ["b"])
    project.renew("b")
    early = make_credential(project.identity("b"), JOB, "b")
    sender.pair("b", early.card)
    sender.renew(renewed_card(old.card, project.renew("a")))
    sender.renew(make_credential(project.identity("a"), JOB, "a").card)  # another process's
    project.days_passed = 20
    for peer in (early, make_credential(project.identity("b"), JOB, "b")):
        header, body = sender.pair("b", peer.card).seal(Lane.MESSAGES, b"", b"hello")
        assert Keyring(peer, ["a"]).read(Lane.MESSAGES, "a", header).open(body) == b"hello"


def test_the_root_that_a_daemon_has_kept_follows_a_renewal(project):
    kept = project.identity("a").trusted_root
    project.renew("a")
    project.days_passed = 20
    assert kept.identify(project.identity("a").certificate)[0].name == "a"
