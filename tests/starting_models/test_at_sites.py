"""What holders and the new job's sites check for themselves, with a server that only passes requests on."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from ccwf.errors import Error, NotAuthorized, Unreachable
from ccwf.execution.disclosure import Disclosure
from ccwf.job.load import load_job
from ccwf.job.orders import make_order
from ccwf.job.signed import as_new_job, sign_order
from ccwf.kit.settings import SiteSettings
from ccwf.process.main import _load
from ccwf.protocol.cohorts import masked_contributors
from ccwf.protocol.order import Order, StartingModel
from ccwf.protocol.policy import SiteRules
from ccwf.protocol.requests import OpenStart, ReadStart
from ccwf.site.approval.approvals import Approvals
from ccwf.site.approval.ruling import Ruling
from ccwf.site.approval.terms import terms_of
from ccwf.site.authorization import authorize_order
from ccwf.site.job_records import SiteJobRecord, SiteJobRecords
from ccwf.site.starting_models import fetcher
from ccwf.site.starting_models.holder import StartingModelHolder
from ccwf.storage.receipts import Receipt, model_path, write_receipt
from ccwf.storage.starting_weights import read_starting_weights
from ccwf.tensors.model_files import write_model
from ccwf.tensors.packed import pack
from ccwf.trust.certificates import Authority
from tests.end_to_end.harness import write_job

PROJECT = Authority("tests")
LEAD = PROJECT.issue("admin", "lead", "one", "lead")


def order_for(sites, quorum=None, **fields):
    return as_new_job(Order("", "toy", "0" * 64, {}, tuple(sites), quorum or len(sites), 0, {}, **fields), LEAD.signer)


class TwoSites:
    """The holder `a`, which has the model of `source`, and the site `b`, which fetches it."""

    def __init__(self, home, source=None):
        self.source = source or order_for("ax")
        self.records = {site: SiteJobRecords((home / site).joinpath) for site in "ab"}
        self.know_source("a")
        self.start = StartingModel(
            job=self.source.job,
            name="last",
            round=3,
            holders=("a",),
            digest=self.write_model(1).digest,
            contributors=masked_contributors(self.source),
        )
        self.rules = SiteRules()
        self.is_away = False
        self.pieces = 0
        self.holder = StartingModelHolder(PROJECT.issue("site", "a"), self.records["a"], None, lambda: self.rules)
        self.changes = asyncio.Queue()
        self.fetcher = fetcher.StartingModelFetcher(
            PROJECT.issue("site", "b"), self.records["b"], None, self._ask, self.changes.put_nowait, asyncio.create_task
        )

    def know_source(self, site):
        record = SiteJobRecord(order=sign_order(LEAD, self.source), submitter=LEAD.signer)
        self.records[site].put(self.source.job, record)

    def write_model(self, value, **fields):
        directory = self.records["a"].directory_of(self.source.job)
        sha256 = write_model(pack({"w": np.full(2, value)}), model_path(directory, "last"))
        receipt = Receipt(sha256=sha256, key=b"k", workflow=0, view=1, round=3, **fields)
        write_receipt(directory, "last", receipt)
        return receipt

    async def _ask(self, request):
        if self.is_away:
            raise Unreachable("the site a is not connected.")
        reader = self.holder.allowed_reader(request)
        if isinstance(request, OpenStart):
            return await self.holder.open(request, reader)
        assert isinstance(request, ReadStart)
        self.pieces += 1
        return self.holder.read(request, reader).sealed

    async def readiness(self, order, passing=("fetching",)):
        """The site's first answer to offers of the job that is not one of those."""
        signed = sign_order(LEAD, order)
        while (answer := self.fetcher.readiness(signed, order, LEAD.signer)).state in passing:
            await self.changes.get()
        return answer

    def weights(self, order):
        return list(read_starting_weights(self.records["b"].directory_of(order.job), self.start)[0].arrays["w"])


def in_a_loop(test):
    return lambda tmp_path, monkeypatch: asyncio.run(test(tmp_path, monkeypatch))


@in_a_loop
async def test_a_sweep_fetches_the_model_once_and_each_job_needs_the_holders_leave(tmp_path, monkeypatch):
    sites = TwoSites(tmp_path)
    first, second, third = (order_for("bc", start_from=sites.start) for _ in range(3))
    assert (await sites.readiness(first)).state == "ready"
    sites.write_model(2)  # as when the job is given more rounds
    assert (await sites.readiness(second)).state == "ready"
    sites.fetcher.forget(first.job)
    assert not (tmp_path / "b" / first.job).exists()
    assert (sites.weights(second), sites.pieces) == ([1, 1], 1)
    sites.rules = SiteRules(download=())
    with pytest.raises(NotAuthorized, match=r"a refused: lead is not listed in its policy \(download\)"):
        await sites.readiness(third)


@in_a_loop
async def test_no_other_model_is_taken_for_the_one_in_the_order(tmp_path, monkeypatch):
    sites = TwoSites(tmp_path)
    sites.write_model(2)
    with pytest.raises(NotAuthorized, match="a no longer has that model"):
        await sites.readiness(order_for("bc", start_from=sites.start))
    monkeypatch.setattr("ccwf.storage.starting_files.is_receipt_of", lambda start, receipt: True)
    (kept,) = (tmp_path / "a" / sites.source.job / "starts").iterdir()
    kept = kept.rename(kept.with_name(f"last-{sites.start.digest[:16]}"))
    with pytest.raises(NotAuthorized, match="is not the one that the submitter signed for"):
        await sites.readiness(order_for("bc", start_from=sites.start))
    write_receipt(kept, "last", sites.write_model(1))
    with pytest.raises(NotAuthorized, match="the model at a was changed or damaged"):
        await sites.readiness(order_for("bc", start_from=sites.start))


@in_a_loop
async def test_a_holder_serves_only_the_sites_and_the_model_of_a_signed_order(tmp_path, monkeypatch):
    sites = TwoSites(tmp_path)
    with pytest.raises(NotAuthorized, match="b is not one of the sites of job"):
        await sites.readiness(order_for("cd", start_from=sites.start))
    with pytest.raises(NotAuthorized, match="does not belong to the order"):
        await sites.readiness(structs.replace(order_for("bc"), start_from=sites.start))


@in_a_loop
async def test_the_wait_for_a_holder_ends_when_it_is_back_or_at_the_bound(tmp_path, monkeypatch):
    sites = TwoSites(tmp_path)
    sites.is_away = True
    order = order_for("bc", start_from=sites.start)
    assert (await sites.readiness(order)).reason.endswith("for up to 3600 s: its holder a cannot be reached")
    sites.is_away = False
    assert (await sites.readiness(order, ("waiting", "fetching"))).state == "ready"
    sites.is_away = True
    monkeypatch.setattr(fetcher, "HOLDER_PATIENCE", 0.01)
    with pytest.raises(NotAuthorized, match=r"it has waited 0\.01 s, and its holder a cannot be reached"):
        await sites.readiness(order_for("bc", start_from=sites.start), ("waiting", "fetching"))


@in_a_loop
async def test_a_damaged_copy_is_named_and_a_resume_fetches_it_again(tmp_path, monkeypatch):
    sites = TwoSites(tmp_path)
    order = order_for("bc", start_from=sites.start)
    await sites.readiness(order)
    (copy,) = (tmp_path / "b").rglob("last.safetensors")
    copy.write_bytes(copy.read_bytes()[:-1] + b"x")
    with pytest.raises(Error, match="copy of the starting model, in the job's recovery/start, is missing or damaged"):
        sites.weights(order)
    await sites.readiness(structs.replace(order, attempt=1))
    assert sites.weights(order) == [1, 1]


@in_a_loop
async def test_the_sites_of_a_secure_job_do_not_take_the_submitters_word_for_its_contributors(tmp_path, monkeypatch):
    sites = TwoSites(tmp_path, order_for("abcd", secure=True))
    with pytest.raises(NotAuthorized, match=r"a refused: .* needs the same contributors"):
        await sites.readiness(order_for("bcd", secure=True, start_from=sites.start))
    without_a = order_for("bcd", secure=True, start_from=structs.replace(sites.start, contributors=tuple("bcd")))
    with pytest.raises(NotAuthorized, match="a refused: its order does not name the contributors"):
        await sites.readiness(without_a)
    sites.know_source("b")
    sites.fetcher.forget(without_a.job)
    with pytest.raises(NotAuthorized, match=r"^its order does not name the contributors"):
        await sites.readiness(without_a)


@pytest.mark.parametrize(
    ("sites", "fields", "fault"),
    [
        ("cba", {"secure": True}, None),
        ("abcx", {"secure": True, "contributors": tuple("abc")}, None),
        ("abcx", {"secure": True}, "needs the same contributors"),
        ("abcx", {"secure": True, "contributors": tuple("abx")}, "needs the same contributors"),
        ("abcx", {}, None),
        ("xy", {}, None),
        ("abx", {}, "needs all of these sites"),
        ("abc", {"quorum": 2}, "no min_clients"),
    ],
)
def test_a_job_from_a_secure_jobs_model_sets_no_contributor_apart(sites, fields, fault):
    start = StartingModel(job=order_for("abc").job, name="last", contributors=tuple("abc"))
    order = order_for(sites, start_from=start, **fields)
    with pytest.raises(NotAuthorized, match=fault) if fault else nullcontext():
        authorize_order(SiteRules(), order, LEAD.signer, LEAD.signer)
        assert set(masked_contributors(order)) == set("abc")  # so the rule holds for the next job too


def test_a_listed_bundle_needs_approval_for_the_model_of_a_job_that_the_site_has_not_run(tmp_path):
    sites = TwoSites(tmp_path)
    order = order_for("ab", start_from=sites.start)
    settings = SiteSettings(policy=SiteRules(code=(order.bundle,)))
    rulings = [Approvals(tmp_path / site, sites.records[site]).ruling(order, LEAD.signer, settings) for site in "ab"]
    assert rulings == [Ruling.LISTED, Ruling.NEEDS_APPROVAL]


@pytest.mark.parametrize("arguments", [{"min_clients": 2}, {"participating_clients": list("abx")}])
def test_each_workflow_is_held_to_a_secure_jobs_contributors_though_the_order_has_them_all(tmp_path, arguments):
    sites = tuple("abcx")
    folder = write_job(tmp_path, "", [{"use": "swarm"} | arguments, {"use": "cross_site_eval"}])
    start = StartingModel(job=order_for("abc").job, name="last", contributors=tuple("abc"))
    words = "swarm needs all of these sites and no min_clients"
    with pytest.raises(NotAuthorized, match=words):
        make_order(load_job(folder, {}, sites), "0" * 64, {}, sites, LEAD.signer, start_from=start)
    folder.rename(tmp_path / "code")  # and a site's job process does not rely on the submitter's check
    given = {"overrides": {}, "sites": sites, "secure": False, "contributors": (), "start_from": start}
    setup = SimpleNamespace(directory=tmp_path, site=SimpleNamespace(approved=True), privacy=(), **given)
    assert words in _load(setup, Disclosure()).reason


def test_an_approval_covers_one_starting_model():
    start = StartingModel(job=order_for("ab").job, name="last", round=3, digest="1" * 64)
    unwritten = structs.replace(start, digest="", checkpoint=(1, 3, b"1", ("a",)))
    starts = [None, start, structs.replace(start, digest="2" * 64), unwritten]
    starts.append(structs.replace(unwritten, checkpoint=(1, 4, b"2", ("a",))))
    terms = [terms_of(order_for("ab", start_from=each), LEAD.signer, None) for each in [*starts, start]]
    assert len(set(terms)) == len(starts)
