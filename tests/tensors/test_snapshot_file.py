import errno
from unittest.mock import patch

import numpy as np
import pytest

import ccwf
from ccwf.tensors.packed import CHUNK, pack
from ccwf.tensors.snapshot_file import SnapshotFile, read_snapshot

SMALL = SnapshotFile(b"body", [pack({"w": np.arange(3, dtype=np.int8)})])


def test_body_and_models_come_back_as_they_were(tmp_path):
    weights = [{"flag": np.array(True)}, {"none": np.zeros((0, 2))}, {"w": np.arange(CHUNK + 1, dtype=np.float32)}]
    stored, path = SnapshotFile(b"body", list(map(pack, weights))), tmp_path / "new" / "file"
    assert stored.write(path) == stored.digest()
    found = read_snapshot(path, stored.digest())
    assert found.body == b"body"
    for model, expected in zip(found.models, weights, strict=True):
        for name, value in model.views().items():
            np.testing.assert_array_equal(value, expected[name], strict=True)
            assert value.flags.aligned


def test_every_flipped_byte_and_every_cut_is_found(tmp_path):
    SMALL.write(path := tmp_path / "file")
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ccwf.Error, match="damaged or cut short"):
                read_snapshot(path)


def test_a_whole_file_that_is_another_is_refused(tmp_path):
    SMALL.write(tmp_path / "file")
    with pytest.raises(ccwf.Error, match="damaged"):
        read_snapshot(tmp_path / "file", SnapshotFile(b"other", []).digest())


def test_every_new_file_has_the_present_format(tmp_path):
    SMALL.write(tmp_path / "file")
    assert read_snapshot(tmp_path / "file").version == 2


def test_a_later_format_is_named(tmp_path):
    SMALL._replace(version=4).write(tmp_path / "file")
    with pytest.raises(ccwf.Error, match="has format 4, and this ccwf reads format 3"):
        read_snapshot(tmp_path / "file")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    SMALL.write(path := tmp_path / "file")
    full = OSError(errno.ENOSPC, "No space left on device")
    with patch("os.fsync", side_effect=full), pytest.raises(ccwf.Error, match="No space left on device"):
        SnapshotFile(b"new", []).write(path)
    assert (read_snapshot(path).body, list(tmp_path.iterdir())) == (b"body", [path])
