"""What a site does with the jobs that it is offered: what it keeps, within which bounds, and what it answers."""

import asyncio
import time
import uuid

import pytest
from msgspec import structs

from ccwf.errors import ConfigError
from ccwf.job.files.bundle import pack
from ccwf.kit.settings import SiteSettings
from ccwf.process.pipe import SiteSetup
from ccwf.protocol.order import Order
from ccwf.protocol.policy import SiteRules
from ccwf.protocol.requests import PIECE
from ccwf.site.admission import Admission
from ccwf.site.approval import intake
from ccwf.site.approval.approvals import Approvals
from ccwf.site.approval.decisions import Decision, ReviewedJob
from ccwf.site.approval.held_job import AdmittedJob, HeldJob
from ccwf.site.approval.signals import wake_daemon, woken_by_console
from ccwf.site.approval.terms import terms_of
from ccwf.site.job_records import SiteJobRecords
from ccwf.trust.certificates import Authority

PROJECT = Authority("tests")
LEAD = PROJECT.issue("admin", "lead", "one", "lead")


class Site:
    """A site's admission, with a server that is a dict of bundles."""

    def __init__(self, state, identity=None):
        self.state = state
        self.settings = SiteSettings()
        self.bundles = {}
        self.asked_again = asyncio.Queue()
        records = SiteJobRecords((state / "jobs").joinpath)
        self.approvals = Approvals(state, records)
        self.intake = intake.Intake(self.approvals, self._read, self.asked_again.put, asyncio.create_task)
        self.admission = Admission(
            identity or PROJECT.issue("site", "a"),
            settings=self._settings,
            setup=SiteSetup(server="", server_key=b""),
            records=records,
            approvals=self.approvals,
            intake=self.intake,
            read_bundle=self._read,
            environment={},
            for_executor=None,
        )

    def _settings(self):
        if self.settings is None:
            raise ConfigError("settings.yaml has a secret typo")
        return self.settings

    async def _read(self, job, offset):
        return self.bundles[job][offset : offset + PIECE]

    def order(self, code=b"", **changes):
        bundle = pack([("job.yaml", False, b"workflows: [{use: swarm}]"), ("task.py", False, code)])
        order = Order(str(uuid.uuid4()), "toy", bundle.digest, {}, ("a", "b"), 2, 0, {})
        self.bundles[order.job] = bundle.data
        return structs.replace(order, **changes)

    async def offer(self, order):
        """The answer, once the site has fetched what it wants to."""
        signed = LEAD.sign(order)
        while (answer := self.admission.consider(order.job, signed)).state == "fetching":
            await self.asked_again.get()
        return answer

    def approve(self, order):
        terms = terms_of(order, LEAD.signer, None)
        decision = Decision(
            kind="approved", job=order.job, attempt=0, terms=terms, data=None, time=time.time(), user="ann"
        )
        seen = ReviewedJob(order=LEAD.sign(order), submitter=LEAD.signer, time=0)
        self.approvals.decisions.approve(seen, decision, order.name, self.bundles[order.job])

    def files(self):
        return sorted(path.name for path in self.state.rglob("*") if path.is_file())


@pytest.fixture
def run(tmp_path):
    async def with_site(story):
        await story(Site(tmp_path))

    return lambda story: asyncio.run(with_site(story))


def test_a_waiting_job_is_kept_packed_and_goes_when_it_is_withdrawn(run):
    @run
    async def _(site):
        first, second = site.order(), site.order()
        assert f"approve_job {first.job[:8]}" in (await site.offer(first)).reason
        await site.offer(second)
        assert site.files() == sorted([f"{first.job}.json", f"{second.job}.json", "bundle"])
        assert isinstance(site.admission.accept(first.job, LEAD.sign(first)), HeldJob)
        assert not (site.state / "jobs").exists()
        site.intake.drop(first.job)
        assert site.approvals.bundle(second) == site.bundles[second.job]
        site.intake.drop(second.job)
        assert site.files() == []


def test_files_that_are_not_the_signed_ones_are_refused_and_not_kept(run):
    @run
    async def _(site):
        order = site.order()
        site.bundles[order.job] += b"!"
        answer = await site.offer(order)
        assert (answer.state, site.files()) == ("refused", [])
        assert "not what the submitter signed" in answer.reason


@pytest.mark.parametrize(("limit", "value"), [("MAX_WAITING", 1), ("MAX_WAITING_BYTES", 150_000)])
def test_a_job_beyond_the_bounds_waits_at_the_server_until_there_is_room(run, monkeypatch, limit, value):
    monkeypatch.setattr(intake, limit, value)

    @run
    async def _(site):
        first, second = site.order(b"1" * 100_000), site.order(b"2" * 100_000)
        await site.offer(first)
        answer = await site.offer(second)
        assert (answer.state, "no room" in answer.reason) == ("waiting", True)
        assert site.approvals.waiting.bytes_used() < 150_000
        site.intake.drop(first.job)
        assert (await site.asked_again.get()).jobs is None
        assert "approve_job" in (await site.offer(second)).reason


def test_no_other_order_can_take_the_id_of_one_that_waits_or_was_approved(run):
    @run
    async def _(site):
        order = site.order()
        swapped = structs.replace(order, overrides={"note": "other"})
        await site.offer(order)
        assert "other code or settings" in (await site.offer(swapped)).reason
        site.approve(order)
        site.intake.drop(order.job)
        assert "other code or settings" in (await site.offer(swapped)).reason


def test_a_job_that_is_like_an_approved_one_is_held_to_the_overrides_that_were_approved(run):
    @run
    async def _(site):
        approved = site.order(overrides={"note": "text"})
        site.approve(approved)
        alike = site.order(overrides={"note": "text", "columns": "0"})  # which does not say that it replaces a list
        runner = site.admission.accept(alike.job, LEAD.sign(alike))
        assert isinstance(runner, AdmittedJob)
        setup = runner.launcher.site
        assert (setup.approved, setup.rules.code, setup.approved_overrides) == (True, (alike.bundle,), ("note",))


def test_a_fault_in_the_owners_files_ends_no_waiting_job_and_lets_none_run(run):
    @run
    async def _(site):
        order = site.order()
        await site.offer(order)
        site.approve(order)
        (site.state / "decisions/jobs" / f"{order.job}.json").write_text("{")
        site.settings = SiteSettings(policy=SiteRules(code="any"))
        assert (await site.offer(order)).state == "waiting"
        site.settings = None
        answer = await site.offer(order)
        assert (answer.state, "secret" in answer.reason) == ("waiting", False)


def test_builtin_is_decided_by_the_files(run):
    @run
    async def _(site):
        site.settings = SiteSettings(policy=SiteRules(code="builtin"))
        answer = await site.offer(site.order())
        assert (answer.state, site.files()) == ("refused", [])
        assert "the file 'task.py'" in answer.reason


def test_a_console_wakes_the_daemon_at_a_path_too_long_for_a_socket_and_no_other_user_can(tmp_path):
    state = tmp_path / ("long" * 50)
    state.mkdir()

    async def story():
        woken = asyncio.Event()
        with woken_by_console(state, woken.set):
            assert [path.stat().st_mode & 0o777 for path in state.iterdir()] == [0o600]
            assert wake_daemon(state)
            await woken.wait()

    asyncio.run(story())
    assert not wake_daemon(state)
