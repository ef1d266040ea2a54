import os
import stat

import pytest

from ccwf.disk import replacing


def test_the_file_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "new" / "file"
    with replacing(path) as partial:
        partial.write_text("whole")
        assert not path.exists()
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "whole")


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path):
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_what_a_killed_writer_left_lends_neither_contents_nor_permissions(tmp_path):
    (left := tmp_path / ".file.partial").write_text("half")
    left.chmod(0o644)
    with replacing(path := tmp_path / "file", mode=0o600):
        pass
    assert (list(tmp_path.iterdir()), path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ([path], "", 0o600)


def test_tagged_writers_may_overlap(tmp_path):
    with replacing(path := tmp_path / "file", tag="a") as outer, replacing(path, tag="b") as inner:
        outer.write_text("last")
        inner.write_text("first")
    assert path.read_text() == "last"


def test_the_contents_are_synced_before_the_name_and_the_name_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    with replacing(path):
        pass
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
