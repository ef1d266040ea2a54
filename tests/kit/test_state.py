"""A daemon's state in a folder outside its kit."""

import os
import shutil
import signal
import stat

import pytest

from ccwf.console.prompt import HISTORY
from ccwf.errors import ConfigError
from ccwf.job_store.store import STORE
from ccwf.kit.kit import open_kit
from ccwf.kit.settings import SiteSettings, load_settings
from ccwf.kit.state import STATE_FILES, lock_state, state_folder
from tests.cli.inline import ccwf
from tests.deployment.cluster import Cluster
from tests.deployment.hands import Held
from tests.end_to_end.harness import COMPLETED, PATIENCE


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


def test_daemons_leave_their_kits_untouched_and_go_on_from_a_backup_of_their_state(tmp_path, state):
    names = ("hub", "north", "south")
    with Cluster(tmp_path, names[1:]) as cluster, Held(tmp_path / "held", rounds=3, held_round=2) as held:
        for name in names:
            (state / name).mkdir(0o755)
            cluster.configure(name, state=str(state / name))
        kits = {name: contents(cluster.kits / name) for name in names}
        admin = cluster.start().connect()
        job = admin.submit_job(held.folder)
        admin.monitor_job(job, PATIENCE, lambda admin, job, meta: meta["round"] != 1)
        held.entered.wait(2)
        for name in names:
            ccwf("backup", cluster.kits / name, tmp_path / "backup" / name)
            assert (tmp_path / "backup" / name / "kit/keys.json").exists()
        cluster.stop(*names, signal=signal.SIGKILL)
        state.rename(tmp_path / "lost")
        for name in names:
            shutil.copytree(tmp_path / "backup" / name / "state", state / name)
        held.release()
        cluster.start()
        result = admin.wait_for_job(job, PATIENCE)
        assert result.status == COMPLETED
        assert [entry["round"] for entry in result.workflows[0]["rounds"]] == [0, 1, 2]
        assert any((state / "north/jobs" / job / "models").iterdir())
        assert {name: contents(cluster.kits / name) for name in names} == kits
        assert {stat.S_IMODE((state / name).stat().st_mode) for name in names} == {0o700}
        written = {path.name for name in names for path in (state / name).iterdir()}
        for name in written - {"state.json"}:  # all that a daemon writes is known as state, and so may be moved
            moved = tmp_path / "moved" / name
            (moved / name).mkdir(parents=True)
            assert state_folder(open_kit(cluster.kits / "north", "site"), str(moved)) == moved


def test_the_default_is_the_kit_and_a_relative_path_starts_there(hearts, state):
    kit = hearts.open("a")
    assert state_folder(kit, None) == kit.directory
    for text, folder in ((".", kit.directory), ("../../state", state)):
        (kit.directory / "settings.yaml").write_text(f"state: {text}")
        assert state_folder(kit, load_settings(kit.directory, SiteSettings).state) == folder


def test_a_missing_folder_is_not_created(hearts, tmp_path):
    with pytest.raises(ConfigError, match=r"No such file.*mount its volume"):
        state_folder(hearts.open("a"), str(tmp_path / "unmounted"))
    assert not (tmp_path / "unmounted").exists()


def test_a_folder_within_the_kit_is_refused(hearts):
    with pytest.raises(ConfigError, match="within the kit"):
        state_folder(hearts.open("a"), str(hearts.out / "a/state"))


def test_state_that_is_left_in_the_kit_must_be_moved_first(hearts, state):
    kit = hearts.open("hub", "server")
    assert STORE in STATE_FILES
    (kit.directory / STORE).touch()
    (kit.directory / "jobs").mkdir()
    with pytest.raises(ConfigError, match=r"still holds jobs, jobs\.db, which would be forgotten"):
        state_folder(kit, str(state))
    for name in (STORE, "jobs"):
        (kit.directory / name).rename(state / name)
    assert state_folder(kit, str(state)) == state


def test_a_folder_with_other_files_is_refused(hearts, state):
    (state / "lost+found").mkdir()
    assert state_folder(hearts.open("a"), str(state)) == state
    (state / "patients.csv").touch()
    with pytest.raises(ConfigError, match=r"holds other files, such as 'patients\.csv'"):
        state_folder(hearts.open("a"), str(state))


def test_another_participants_folder_is_refused(hearts, state):
    with lock_state(hearts.open("a"), state):
        pass
    assert state_folder(hearts.open("a"), str(state)) == state
    with pytest.raises(ConfigError, match="belongs to a of the project hearts"):
        state_folder(hearts.open("b"), str(state))


def test_the_owner_may_use_the_console_before_the_daemons_first_start(hearts, state):
    kit = hearts.open("a")
    (kit.directory / "settings.yaml").write_text(f"state: {state}")
    (state / HISTORY).touch()  # as the prompt does
    ccwf("owner", kit.directory, "-c", "drain", "-c", "list_jobs")
    assert state_folder(kit, str(state)) == state


def test_a_read_only_kit_without_state_is_told_of_that_setting(hearts, monkeypatch):
    kit = hearts.open("a")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # since no mode stops root
    with pytest.raises(ConfigError, match=r"meant to be read-only.*`state`"):
        lock_state(kit, kit.directory)
