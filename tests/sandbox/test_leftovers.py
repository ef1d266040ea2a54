"""Whatever a job leaves in its work folder, the daemon neither trips over it nor follows it."""

import os

import pytest

from ccwf.disk import remove_tree
from ccwf.job.files.bundle import pack
from ccwf.job.files.restore import restore_bundle
from ccwf.kit.permissions import kept_private


@pytest.fixture
def work(tmp_path):
    """A work folder with a pipe, links that lead out, a closed directory and a very deep one."""
    work = tmp_path / "kit" / "jobs" / "one" / "work"
    (work / "closed").mkdir(parents=True)
    (work / "closed" / "file").touch()
    (work / "closed").chmod(0)
    (tmp_path / "outside").mkdir(0o755)
    (tmp_path / "outside" / "file").touch(0o644)
    (work / "set-aside").symlink_to(tmp_path / "outside")
    (work / "link").symlink_to(tmp_path / "outside" / "file")
    os.mkfifo(work / "pipe")
    above = os.open(work, os.O_RDONLY)
    for _ in range(1100):  # more than Python can recurse, and in the end more than a path can hold
        os.mkdir("dir", dir_fd=above)
        below = os.open("dir", os.O_RDONLY, dir_fd=above)
        os.close(above)
        above = below
    os.close(above)
    before = {path: path.stat().st_mode for path in tmp_path.glob("outside/**/*")}
    yield work
    remove_tree(work)
    assert {path: path.stat().st_mode for path in tmp_path.glob("outside/**/*")} == before


def test_the_daemon_starts(work):
    with kept_private(work.parents[2], work.parents[2]):
        assert (work / "dir" / "dir").stat().st_mode & 0o077 == 0


def test_it_can_be_removed(work):
    remove_tree(work)
    assert not work.exists()


def test_what_is_set_aside_stays_within_it(work):
    bundle = pack([("job.yaml", False, b"signed")]).data
    restore_bundle(bundle, work.with_name("code"))
    (work.with_name("code") / "job.yaml").write_text("changed")
    assert restore_bundle(bundle, work.with_name("code")) == ["job.yaml"]
    assert (work / "set-aside" / "1" / "job.yaml").read_text() == "changed"
