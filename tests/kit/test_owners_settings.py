"""An owner's settings outlast provisioning, and a kit stays closed to the machine's other users."""

import os
import shutil
from pathlib import Path

import pytest

import ccwf
from ccwf.kit.keys import keygen
from ccwf.kit.kit import open_kit
from ccwf.kit.permissions import kept_private
from ccwf.kit.provision import provision
from ccwf.kit.settings import SiteSettings
from ccwf.kit.settings_in_force import settings_reader
from ccwf.kit.state import lock_state

SAMPLE = Path(__file__).parents[1] / "formats/samples/0.1.0"
STRICT = "policy: {submitters: [lead@example.org]}\n"


@pytest.fixture
def owner(tmp_path):
    (owner := tmp_path / "owner").mkdir()
    (owner / "settings.yaml").write_text(STRICT)
    return owner


def submitters(folder):
    return settings_reader(folder)().policy.submitters


@pytest.mark.parametrize("options", [{}, {"renew": True}, {"replace": ["a"]}])
@pytest.mark.parametrize("moved_away", [False, True])
def test_copying_a_provisioned_folder_over_a_kit_keeps_its_owners_policy(hearts, owner, options, moved_away):
    if moved_away:
        shutil.rmtree(hearts.out / "a")
    hearts.provision(**options)
    shutil.copytree(hearts.out / "a", owner, dirs_exist_ok=True)
    assert submitters(owner) == ("lead@example.org",)


def test_settings_that_were_written_before_the_kit_came_stay(hearts, owner):
    keygen("c", owner)
    hearts.add(f"{{name: c, type: site, request: {owner / 'c.csr'}}}")
    hearts.provision()
    shutil.copytree(hearts.out / "c", owner, dirs_exist_ok=True)
    assert submitters(owner) == ("lead@example.org",)


def test_provisioning_sets_aside_the_settings_that_an_earlier_release_wrote_unless_they_were_edited(tmp_path, owner):
    project = shutil.copytree(SAMPLE, tmp_path / "project")
    edited = (project / "kits/north/settings.yaml").read_text() + "max_jobs: 2\n"
    (project / "kits/north/settings.yaml").write_text(edited)
    lines = provision(project / "project.yml", project / "kits", renew=True)
    shutil.copytree(project / "kits/south", owner, dirs_exist_ok=True)
    assert submitters(owner) == ("lead@example.org",)
    assert (project / "kits/north/settings.yaml").read_text() == edited
    assert ["north" in line for line in lines if "do not copy its settings.yaml" in line] == [True]


@pytest.mark.parametrize("options", [{"renew": True}, {"replace": ["a"]}])
def test_a_site_whose_whole_folder_is_swapped_for_a_reissued_kit_waits_for_its_owners_choice(hearts, owner, options):
    hearts.provision(**options)
    shutil.rmtree(owner)
    shutil.copytree(hearts.out / "a", owner)
    with pytest.raises(ccwf.ConfigError, match="is missing from this renewed or replaced kit"):
        submitters(owner)
    (owner / "settings.yaml").touch()
    assert submitters(owner) == "any"


def test_a_site_that_has_run_on_the_defaults_goes_on_with_them_after_a_renewal(hearts):
    assert submitters(hearts.out / "a") == "any"
    with lock_state(open_kit(hearts.out / "a", "site"), (hearts.out / "a").resolve()):
        hearts.provision(renew=True)
    assert settings_reader(hearts.out / "a")() == SiteSettings()


def test_a_running_site_whose_settings_go_does_not_fall_back_to_the_defaults(owner):
    read = settings_reader(owner)
    read()
    (owner / "settings.yaml").unlink()
    with pytest.raises(ccwf.ConfigError, match="has gone"):
        read()


@pytest.mark.parametrize("name", ["hub", "north"])
def test_a_daemon_closes_what_an_earlier_release_left_open_but_not_the_owners_data(tmp_path, name):
    kit = shutil.copytree(SAMPLE / "kits" / name, tmp_path / "kit")
    state = [kit, *kit.rglob("*")]
    (kit / "data").mkdir()
    (rows := kit / "data/rows").touch()
    for path in [*state, rows]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    (work := kit / "jobs/other/work").mkdir(parents=True)
    os.link(rows, work / "hard")
    (work / "soft").symlink_to(rows)
    with kept_private(kit, kit):
        pass
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in state} == {(True, 0o700), (False, 0o600)}
    assert rows.stat().st_mode & 0o777 == 0o644
