import errno
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ccwf.errors import Error
from ccwf.protocol.requests import Upload
from ccwf.server.bundles import Bundles

DATA = bytes(range(256)) * 400
DIGEST = hashlib.sha256(DATA).hexdigest()


def upload(bundles, data=DATA):
    offset = 0
    while offset < len(data):
        offset = bundles.receive("lead", Upload(DIGEST, len(data), offset, data[offset : offset + 100]))


def test_one_kit_can_upload_a_bundle_over_several_connections_at_once(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(upload, [Bundles(tmp_path, 2**20)] * 4))
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(DIGEST, DATA)]


@pytest.mark.parametrize(("limit", "words"), [(2**20, "does not have the hash"), (1000, "the server takes")])
def test_a_wrong_or_oversized_upload_leaves_nothing(tmp_path, limit, words):
    with pytest.raises(Error, match=words):
        upload(Bundles(tmp_path, limit), DATA[::-1])
    assert not list(tmp_path.iterdir())


def test_a_bundles_name_is_on_the_disk_before_its_upload_is_confirmed(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    upload(Bundles(tmp_path, 2**20))
    assert synced == [(tmp_path / DIGEST).stat().st_ino, tmp_path.stat().st_ino]


def test_only_old_uploads_that_no_job_uses_are_swept(tmp_path):
    for name in ("used", "abandoned", "fresh"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, None if name == "fresh" else (0, 0))
    Bundles(tmp_path, 0).sweep({"used"}.__contains__)
    assert {path.name for path in tmp_path.iterdir()} == {"used", "fresh"}


def test_an_upload_that_finds_the_disk_full_leaves_nothing(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(Error, match="cannot store the job: No space left"):
        upload(Bundles(tmp_path, 2**20))
    assert not list(tmp_path.iterdir())


def test_an_upload_is_refused_and_removed_before_it_takes_the_disks_reserve(tmp_path, monkeypatch):
    bundles = Bundles(tmp_path, 2**20, min_free_mib=1)
    bundles.receive("lead", Upload(DIGEST, len(DATA), 0, DATA[:100]))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**30, free=2**20 + len(DATA)))
    with pytest.raises(Error, match=r"has 1\.0 MiB free, and the job needs 1\.2 MiB"):
        upload(bundles)
    assert not list(tmp_path.iterdir())


def test_an_upload_replaces_a_damaged_bundle(tmp_path):
    upload(bundles := Bundles(tmp_path, 2**20))
    (tmp_path / DIGEST).write_bytes(DATA[:100])
    upload(bundles)
    assert bundles.read(DIGEST) == DATA
