import sqlite3
import uuid
from contextlib import closing

import pytest

from ccwf.errors import ConfigError
from ccwf.job_store import store as module
from ccwf.job_store.store import VERSION, JobRecord, Store, StoredJob, StoreError
from ccwf.protocol.events import Notice, Status
from ccwf.protocol.order import Order
from ccwf.protocol.pieces import EventReader
from ccwf.server.refusal_audit import MAX_EACH, WINDOW, RefusalAudit
from ccwf.server.relay import Relay
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.trust.certificates import Authority
from ccwf.trust.credentials import SERVER, Card
from ccwf.wire.sockets import MAX_FRAME

LEAD = Authority("tests").issue("admin", "lead", role="lead")


def new_job():
    order = Order(str(uuid.uuid4()), "toy", "0" * 64, {}, ("a", "b"), 2, 0, {})
    return StoredJob(
        order, JobRecord(signed=LEAD.sign(order), submitter=LEAD.signer, submitted=1, queued=1), CommitLedger()
    )


def notice(size):
    return Notice(0.0, "note", None, None, "." * size)


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "jobs.db")) as store:
        yield store


def test_the_next_server_finds_jobs_and_disabled_sites(store, tmp_path):
    store.save(job := new_job(), [notice(1)])
    store.set_disabled("a", True)
    with closing(Store(tmp_path / "jobs.db")) as again:
        assert (again.unfinished(), again.disabled) == ([job], {"a"})
        assert len(again.events(job.order.job, 0)[0]) == 1


def test_a_store_of_a_later_release_is_refused_and_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "jobs.db")) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=f"format {VERSION + 1}.*Upgrade ccwf"):
        Store(path)
    assert path.read_bytes() == before


def test_a_file_that_is_no_store_is_refused(tmp_path):
    (tmp_path / "jobs.db").write_bytes(b"text" * 100)
    with pytest.raises(ConfigError, match="cannot open the job store"):
        Store(tmp_path / "jobs.db")


def test_a_full_disk_stops_the_server_and_leaves_no_half_of_a_change(tmp_path):
    failures = []
    with closing(Store(tmp_path / "jobs.db", failures.append)) as store:
        store.save(job := new_job())
        store._db.execute("PRAGMA max_page_count = 1")  # which SQLite raises to the present size
        job.record.status = Status.RUNNING
        with pytest.raises(StoreError, match="disk is full") as failure:
            store.save(job, [notice(100_000)])
        assert failures == [failure.value]
    with closing(Store(tmp_path / "jobs.db")) as store:
        assert store.find()[0].record.status == Status.SUBMITTED
        assert store.events(job.order.job, 0) == ([], 0, True)


def test_events_come_in_pages_with_none_lost_or_repeated(store, monkeypatch):
    monkeypatch.setattr(module, "PAGE_BYTES", 500)
    store.append("job", [notice(size) for size in (100, 101, 1000, 102)])
    sizes, after, whole = [], 0, False
    while not whole:
        page, after, whole = store.events("job", after)
        sizes.append([event.count(b".") for event in page])
    assert sizes == [[100, 101], [1000], [102]]


def test_a_deleted_id_stays_used_and_each_site_is_told_once(store):
    store.save(job := new_job())
    store.delete(name := job.order.job, job.order.sites)
    store.told("a", name)
    assert (store.find(), store.knows(name), store.untold("a"), store.untold("b")) == ([], True, [], [name])


def test_the_next_relay_knows_the_sites_job_processes_until_their_job_is_over(store):
    job, keys = new_job(), {"a": b"a" * 32, SERVER: b"s" * 32}

    def known():
        relay = Relay(None, None, bool, store)
        return [site for site, key in keys.items() if relay.knows(key.hex())]

    for site, key in keys.items():
        Relay(None, None, bool, store).admit(Card(job.order.job, site, b"", b"", b"", key))
    assert known() == ["a"]
    job.record.status = Status.ABORTED
    store.save(job)
    assert known() == []


def test_a_flood_of_refusals_is_bounded_and_hides_nobody_elses(store):
    now = 0
    refusals = RefusalAudit(store, lambda: now)
    for number in range(2 * MAX_EACH):
        refusals.add(f"key {number}", "connect", "", "unknown", stranger=True)
        refusals.add("loud", "abort", str(number), "no")
        refusals.add("quiet", "abort", "job", "no")
    assert len(store.audit_trail(10_000)) == 2 * MAX_EACH + 1
    now += WINDOW + 1
    refusals.add("loud", "abort", "\x1b[2J", "no\nmore")
    [entry] = store.audit_trail(1)
    assert (entry.target, entry.outcome) == (r"\x1b[2J", r"refused: no\nmore")


def test_an_event_larger_than_a_frame_is_handed_out_in_pages_and_read_whole(store):
    events = [notice(1), notice(MAX_FRAME + 1), notice(2)]
    store.save(job := new_job(), events)
    reader, read, after, whole = EventReader(), [], 0, False
    while not whole:
        page, after, whole = store.events(job.order.job, after)
        assert sum(map(len, page)) <= module.PAGE_BYTES
        read += reader.read(page)
    assert read == events
