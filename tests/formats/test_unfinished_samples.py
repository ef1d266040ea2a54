"""The jobs that a release left failed or unfinished give their latest models."""

import sqlite3
from contextlib import closing

import pytest

import ccwf
from ccwf.job_store.store import VERSION, Store
from tests.formats.daemons import running

SUMS = [33, 53.25]  # of the models of the first two rounds


def test_the_job_store_is_migrated_once_and_loses_nothing(sample, jobs):
    path = sample / "kits/hub/jobs.db"

    def contents(*queries):
        with closing(sqlite3.connect(path)) as database:
            return [database.execute(query).fetchall() for query in queries]

    lasting = ("SELECT * FROM audit", "SELECT * FROM events WHERE kind != 'JobFinished'", "SELECT job FROM deleted")
    before = contents(*lasting)
    with closing(Store(path)) as store:
        models = {name: store.find(jobs[name])[0].ledger.models() for name in ("completed", "failed", "interrupted")}
    assert {name: found["last"].round for name, found in models.items()} == {
        "completed": 3,
        "failed": 0,
        "interrupted": 1,
    }
    assert (contents(*lasting), contents("PRAGMA user_version")) == (before, [[(VERSION,)]])
    migrated = path.read_bytes()
    Store(path).close()
    assert path.read_bytes() == migrated


def test_an_aborted_simulation_gives_its_models(sample):
    result = ccwf.JobResult.load(sample / "workspace")
    assert result.status == "FINISHED:ABORTED"
    assert [result.model(which)["w"].sum() for which in ("best", "last")] == SUMS


def test_a_failed_job_gives_its_models_and_an_old_download_loses_no_change(sample, jobs):
    changed = sample / "downloads/completed/models/best.safetensors"
    changed.write_bytes(b"fine-tuned")
    with running(sample / "kits") as admin:
        result = admin.download_job_result(jobs["failed"], sample / "downloads/failed")
        with pytest.warns(match="best.safetensors is not as ccwf wrote it"):
            admin.download_job_result(jobs["completed"], sample / "downloads/completed")
    assert (result.models["last"]["round"], result.model()["w"].sum()) == (0, SUMS[0])
    assert (sample / "downloads/failed/result.earlier.json").exists()
    assert changed.read_bytes() == b"fine-tuned"
