"""Every stored file under every damage, and the limits on disks as admins and owners meet them."""

import asyncio
import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ccwf.admin import jobs
from ccwf.errors import Error
from ccwf.job_store.opening import LOST, open_server_store, require_no_loss
from ccwf.job_store.store import Store, StoreError
from ccwf.protocol.pieces import EventReader
from ccwf.server.backup import back_up
from ccwf.site.job_records import SiteJobRecords
from tests.cli.inline import ccwf
from tests.disks.stored_files import DAMAGES, HARMLESS, MENDED, ON_RUNNING_DAEMONS, ROWS, UNSEEN, download
from tests.end_to_end.harness import PATIENCE
from tests.server.test_jobs import open_jobs, submit

WORKSPACE = Path(__file__).parents[1] / "formats/store_format_2/workspace"
CASES = [
    pytest.param(row, damage, outcome, id=f"{row.place}/{row.pattern} {damage}")
    for row in ROWS
    for damage in DAMAGES
    if (outcome := row.otherwise.get(damage, row.outcome)) is not UNSEEN
]


@pytest.fixture
def running(stored):
    yield stored
    stored.restore_jobs()


def files_of(row, stored, folder):
    pattern = row.pattern
    for name, job in (("FAILED", stored.failed), ("WAITING", stored.waiting)):
        pattern = pattern.replace(f"BUNDLE_OF_{name}", stored.jobs[job].order.bundle).replace(name, job)
    return sorted(path for path in folder.glob(pattern) if path.is_file() and path.suffix != ".pyc")


@pytest.mark.parametrize(("row", "damage", "outcome"), CASES)
def test_a_damaged_file_is_mended_or_named(request, stored, tmp_path, row, damage, outcome):
    if row.use in ON_RUNNING_DAEMONS:
        folder = request.getfixturevalue("running").cluster.kits / row.place
    else:
        folder = shutil.copytree(WORKSPACE if row.place == "workspace" else stored.backups / row.place, tmp_path / "it")
    before = {path: path.read_bytes() for path in files_of(row, stored, folder)}
    assert before
    for path in before:
        DAMAGES[damage](path)
    if outcome not in (MENDED, HARMLESS):
        with pytest.raises(Error, match=re.compile(outcome, re.DOTALL)):
            row.use(stored, folder)
        return
    row.use(stored, folder)
    if outcome == MENDED:
        assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("place", ["hub", "north"])
def test_the_table_has_every_file_that_a_daemon_has_stored(stored, place):
    folder = stored.backups / place
    listed = {path for row in ROWS if row.place == place for path in files_of(row, stored, folder)}
    assert {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"} == listed


@pytest.fixture
def hub(stored, tmp_path):
    return shutil.copytree(stored.backups / "hub", tmp_path / "hub")


def change(hub, statement, *values):
    with closing(sqlite3.connect(hub / "jobs.db")) as database, database:
        database.execute(statement, values)


def test_damage_that_a_running_server_meets_stops_it_by_name_and_is_not_backed_up(hub, tmp_path):
    DAMAGES["garbled"](hub / "jobs.db")
    with pytest.raises(Error, match=r"no backup was made: .*jobs\.db: .*malformed"):
        back_up(hub, tmp_path / "backup")
    failures = []
    with closing(Store(hub / "jobs.db", failures.append)) as store, pytest.raises(StoreError, match="It is damaged"):
        store.find()
    assert len(failures) == 1


def test_a_damaged_entry_in_the_store_is_named_and_spares_the_other_jobs(stored, hub, caplog):
    change(hub, "UPDATE jobs SET ledger = x'c1' WHERE id = ?", stored.failed)
    change(hub, "UPDATE events SET body = x'c1'")
    with closing(open_server_store(hub, None)) as store:
        assert [job.order.job for job in store.find()] == [stored.waiting]
        with pytest.raises(Error, match=r"damaged in the server's jobs\.db"):
            list(EventReader().read(store.events(stored.waiting, 0)[0]))
    assert f"job {stored.failed} is damaged in" in caplog.text


@pytest.mark.parametrize("restores", [True, False])
def test_a_lost_store_bars_jobs_until_it_is_restored_or_given_up(stored, hub, restores):
    (hub / "jobs.db").write_bytes(b"")
    (hub / "jobs.db-wal").write_bytes(b"the latest changes")
    for _ in range(2):
        with closing(open_server_store(hub, None)) as store, pytest.raises(Error, match="takes no new job"):
            require_no_loss(store.directory)
    assert (hub / LOST / "jobs.db-wal").read_bytes() == b"the latest changes"
    if restores:
        shutil.copy(stored.backups / "hub/jobs.db", hub)
    else:
        shutil.rmtree(hub / LOST)
    open_server_store(hub, None).close()
    require_no_loss(hub)


@pytest.mark.parametrize("name", ["jobs", "bundles"])
def test_a_new_server_with_a_folder_on_another_disk_has_lost_no_store(tmp_path, name):
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub" / name).symlink_to(tmp_path / "disk")
    open_server_store(tmp_path / "hub", None).close()
    require_no_loss(tmp_path / "hub")


def test_a_server_without_its_store_refuses_jobs_and_keeps_their_bundles_for_the_backup(hub):
    async def story():
        async with open_jobs(hub) as server:
            with pytest.raises(Error, match=r"jobs\.db was found empty or missing"):
                submit(server.jobs)

    (hub / "jobs.db").unlink()
    bundles = list(hub.glob("bundles/*"))
    for path in bundles:
        os.utime(path, (0, 0))
    asyncio.run(story())
    assert [path.exists() for path in bundles] == [True, True]
    with pytest.raises(Error, match=r"no backup was made: .* was lost"):
        back_up(hub, hub.with_name("backup"))


def test_a_garbled_key_does_not_make_a_finished_job_unfinished(stored, tmp_path):
    folder = shutil.copytree(stored.backups / "north/jobs" / stored.failed, tmp_path / stored.failed)
    (folder / "job.json").write_bytes((folder / "job.json").read_bytes().replace(b"finished", b"\xff" * 8))
    with pytest.raises(Error, match=r"job\.json is damaged"):
        SiteJobRecords(tmp_path.joinpath).get(stored.failed)


def test_a_sites_log_is_capped_and_its_readers_get_the_newest_entries(stored):
    north = stored.cluster.kits / "north"
    assert 2**19 < sum(path.stat().st_size for path in north.glob(f"jobs/{stored.failed}/log*")) <= 2**20
    from_admin = [json.loads(line) for line in stored.admin.get_job_logs(stored.failed, "north").splitlines()]
    from_owner = json.loads(ccwf("owner", north, "--json", "-c", f"show_job {stored.failed} --all").stdout)["log"]
    assert from_admin == from_owner
    assert 35 < sum(entry["event"].startswith("xxx") for entry in from_admin) < 100
    assert [entry["event"] for entry in from_admin if "step " in entry["event"]] == ["step 999"]


def test_status_says_which_site_lacks_room_and_how_much(stored):
    def reasons_when(lacks_room):
        ccwf("owner", stored.cluster.kits / "south", "-c", "list_jobs")
        connection = stored.admin._connection
        changes = jobs.waits(connection, jobs.find(connection, stored.waiting))
        return next(reasons for reasons in changes if ("south" in reasons) == lacks_room)

    stored.cluster.configure("south", min_free_mib=10**9)
    reason = reasons_when(True)["south"]
    assert re.fullmatch(r"its disk has [\d,.]+ MiB free, and the job needs 1,000,000,000\.\d MiB", reason)
    stored.cluster.configure("south", min_free_mib=None)
    assert list(reasons_when(False)) == ["north"]


def test_after_keep_days_a_model_is_still_handed_out_and_a_resume_says_what_is_gone(running):
    cluster = running.cluster
    folder = cluster.kits / "north/jobs" / running.failed
    cluster.configure("north", keep_days=1e-9)
    ccwf("owner", cluster.kits / "north", "-c", "list_jobs")
    cluster.daemons["north"].says("were removed, after keep_days")
    cluster.configure("north", keep_days=None)
    lasting = {"bundle", "expired", "job.json", "mark.json", "models", "outputs", "receipts", "sums.jsonl"}
    assert {path.name for path in folder.iterdir()} == lasting
    assert (cluster.kits / "north/sent" / f"{running.failed}.jsonl").exists()
    download(running, folder)
    running.admin.resume_job(running.failed)
    error = running.admin.wait_for_job(running.failed, PATIENCE).error
    assert (error["site"], "removed after keep_days. Submit it anew" in error["message"]) == ("north", True)
