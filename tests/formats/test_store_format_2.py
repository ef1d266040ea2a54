"""A job store of format 2, whose ledgers had the fields `last` and `best`, opens whole."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import ccwf
from ccwf.codec import encode
from ccwf.job_store.store import VERSION, Store
from ccwf.server.backup import back_up
from tests.formats.test_samples import SUMS, assert_complete

HERE = Path(__file__).parent
STORED = HERE / "store_format_2"
RENAMED = {"pinned": "kept_for_view", "lent": "kept_for_downloads", "finals": "kept_from_earlier"}


@pytest.fixture
def workspace(tmp_path):
    return shutil.copytree(STORED / "workspace", tmp_path / "workspace")


def query(path, text, *values):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(text, values).fetchall()


def raw_ledger(path):
    [(stored,)] = query(path, "SELECT ledger FROM jobs")
    return msgspec.msgpack.decode(stored)


@pytest.mark.parametrize(("name", "produced"), [("workspace/server/jobs.db", ["last", "best"]), ("completed.db", [])])
def test_the_store_is_migrated_once_and_every_field_of_its_ledger_is_kept(tmp_path, name, produced):
    path = shutil.copy(STORED / name, tmp_path / "jobs.db")
    assert query(path, "PRAGMA user_version") == [(2,)]
    old = raw_ledger(path)
    events = query(path, "SELECT * FROM events")
    Store(path).close()
    expected = {RENAMED.get(key, key): value for key, value in old.items() if key != "trained"}
    expected["results"] = {"last": expected.pop("last"), "best": expected.pop("best")}
    expected["result_sites"] = expected.pop("keepers")
    added = {"wait": None, "stopping": False, "cause": "all rounds", "ends": {}, "reopened": []}
    added["files_before_reopening"] = {}
    assert raw_ledger(path) == expected | added | {"produced": produced}
    assert old["best"]["round"] == 0 < old["last"]["round"]
    assert (query(path, "SELECT * FROM events"), query(path, "PRAGMA user_version")) == (events, [(VERSION,)])
    migrated = path.read_bytes()
    Store(path).close()
    assert path.read_bytes() == migrated


def test_a_lost_result_is_rebuilt_with_both_models(workspace):
    (workspace / "result.json").unlink()
    for folder in list(workspace.glob("sites/*/models")):
        shutil.rmtree(folder)
    result = ccwf.JobResult.load(workspace)
    assert [result.model(name)["w"].sum() for name in ("best", "last")] == SUMS[:2]


def test_an_interrupted_simulation_resumes_to_the_undisturbed_bytes(workspace):
    job = shutil.copytree(HERE / "samples/0.1.0/job", workspace.with_name("job"))
    result = ccwf.simulate(job, workspace=workspace, overrides={"stop": "hang"}, resume=True)
    assert_complete(result, HERE / "samples/0.1.0")


def test_a_ledger_that_an_earlier_release_writes_after_the_migration_keeps_its_results(workspace):
    """A simulation can run on through an upgrade, while the new release reads its result."""
    path = workspace / "server/jobs.db"
    old = raw_ledger(path)
    with closing(Store(path)) as store:
        migrated = store.find()
        query(path, "UPDATE jobs SET ledger = ?", encode(old))
        assert store.find() == migrated


def test_a_backup_reads_the_store_without_migrating_it(workspace, tmp_path):
    kit = workspace / "server"
    (kit / "kit.json").touch()
    query(kit / "jobs.db", "UPDATE jobs SET status = 'RUNNING'")
    before = raw_ledger(kit / "jobs.db")
    back_up(kit, tmp_path / "backup")
    assert raw_ledger(tmp_path / "backup/jobs.db") == raw_ledger(kit / "jobs.db") == before
