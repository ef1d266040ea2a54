"""`ccwf backup` of running daemons, and restoring it."""

import os
import shutil
import signal
import sqlite3
import stat
from contextlib import closing

import pytest

from ccwf.disk import remove_tree
from ccwf.errors import ConfigError, Error
from ccwf.job_store.store import Store
from ccwf.server.backup import back_up, discard_stale_log
from tests.cli.inline import ccwf
from tests.deployment.cluster import Cluster
from tests.deployment.hands import Held
from tests.end_to_end.harness import COMPLETED, PATIENCE


def modes(folder):
    paths = (path for path in [folder, *folder.rglob("*")] if not path.name.endswith(("-wal", "-shm")))
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.fixture
def kit(tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/kit.json").write_text("{}")
    return tmp_path / "hub"


def test_a_running_federation_is_restored_and_its_job_goes_on(tmp_path):
    names = ("hub", "north", "south")
    with Cluster(tmp_path, names[1:]) as cluster, Held(tmp_path / "held", rounds=3, held_round=2) as held:
        admin = cluster.start().connect()
        job = admin.submit_job(held.folder)
        admin.monitor_job(job, PATIENCE, lambda admin, job, meta: meta["round"] != 1)
        held.entered.wait(2)
        trail = admin.get_audit_trail()
        for name in names:
            ccwf("backup", cluster.kits / name, tmp_path / "backup" / name)
        assert modes(tmp_path / "backup/hub") == modes(cluster.kits / "hub")
        cluster.stop(*names, signal=signal.SIGKILL)
        for name in names:
            (cluster.kits / name).rename(tmp_path / f"lost-{name}")
            shutil.copytree(tmp_path / "backup" / name, cluster.kits / name)
        held.release()
        cluster.start()
        result = admin.wait_for_job(job, PATIENCE)
        assert result.status == COMPLETED
        assert [entry["round"] for entry in result.workflows[0]["rounds"]] == [0, 1, 2]
        assert admin.get_audit_trail()[: len(trail)] == trail != []


def test_a_store_that_is_restored_beside_a_stale_log_has_every_audit_row(kit, tmp_path):
    with closing(Store(kit / "jobs.db")) as store:
        for number in range(1500):
            store.audit("boss", "submit", str(number), "done")
            if number == 700:
                stale = (kit / "jobs.db-wal").read_bytes()
        back_up(kit, tmp_path / "backup")
    (kit / "jobs.db-wal").write_bytes(stale)
    shutil.copy(tmp_path / "backup/jobs.db", kit)
    discard_stale_log(kit)
    with closing(Store(kit / "jobs.db")) as store:
        assert [entry.target for entry in store.audit_trail(10_000)] == list(map(str, range(1500)))


def test_the_log_of_a_killed_server_is_kept(kit, tmp_path):
    with closing(Store(kit / "jobs.db")) as store:
        store.audit("boss", "submit", "job", "done")
        killed = shutil.copytree(kit, tmp_path / "killed")
    discard_stale_log(killed)
    with closing(sqlite3.connect(killed / "jobs.db")) as store:
        assert store.execute("SELECT who FROM audit").fetchall() == [("boss",)]


def test_a_backup_replaces_nothing(kit, tmp_path):
    back_up(kit, tmp_path / "backup")
    for source, target, cause in [
        (kit, tmp_path / "backup", "exists"),
        (kit, kit / "backup", "within the kit"),
        (tmp_path, tmp_path / "other", "not a kit"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            back_up(source, target)


def test_what_an_owner_keeps_behind_links_is_in_the_backup(kit, tmp_path):
    (tmp_path / "disk/J").mkdir(parents=True)
    (tmp_path / "disk/J/job.json").write_text("record")
    (tmp_path / "secret").write_text("keys")
    (kit / "jobs").symlink_to(tmp_path / "disk")
    (kit / "keys.json").symlink_to(tmp_path / "secret")
    (kit / "data").symlink_to(tmp_path / "patients")
    back_up(kit, tmp_path / "backup")
    shutil.rmtree(tmp_path / "disk")
    (tmp_path / "secret").write_text("other keys")
    assert (tmp_path / "backup/jobs/J/job.json").read_text() == "record"
    assert (tmp_path / "backup/keys.json").read_text() == "keys"
    assert (tmp_path / "backup/data").is_symlink()
    with pytest.raises(Error, match="jobs: No such file"):
        back_up(kit, tmp_path / "second")


def test_nothing_that_a_job_leaves_stops_a_backup(kit, tmp_path, caplog):
    work = kit / "jobs/J/work"
    (work / "recovery").mkdir(parents=True)
    (work / "recovery/model-v1-r1").symlink_to(kit / "kit.json")
    os.mkfifo(work / "recovery/model-v1-r2")
    (work / "notes").write_text("kept")
    (work / "deep").mkdir()
    for _ in range(1100):
        (work / "outer").mkdir()
        (work / "deep").rename(work / "outer/d")
        (work / "outer").rename(work / "deep")
    try:
        back_up(kit, tmp_path / "backup")
    finally:
        remove_tree(work)
    assert (tmp_path / "backup/jobs/J/work/notes").read_text() == "kept"
    assert [path.is_symlink() for path in (tmp_path / "backup/jobs/J/work/recovery").iterdir()] == [True]
    assert "the backup lacks 1 " in caplog.text


def test_a_job_that_swaps_its_folder_for_a_link_gets_no_keys_into_the_backup(kit, tmp_path, monkeypatch):
    work = kit / "jobs/J/work"
    (work / "bait").mkdir(parents=True)
    lstat = os.lstat

    def lstat_and_swap(path, **options):
        status = lstat(path, **options)
        if os.path.basename(path) == "bait":  # noqa: PTH119
            (work / "bait").rmdir()
            (work / "bait").symlink_to(kit)
        return status

    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", lstat_and_swap)
        back_up(kit, tmp_path / "backup")
    assert (work / "bait").is_symlink()
    assert list((tmp_path / "backup/jobs/J/work").iterdir()) == []


@pytest.mark.parametrize("text", ["state: [/var/lib/ccwf]", "state: ''"])
def test_a_state_that_is_no_path_is_not_taken_for_none(kit, tmp_path, text):
    (kit / "settings.yaml").write_text(f"other: 1\n{text}")
    with pytest.raises(ConfigError, match=r"settings\.yaml:2: state"):
        back_up(kit, tmp_path / "backup")
