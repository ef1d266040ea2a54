"""An app that is given as a .fab, which may come from anyone."""

import hashlib
import stat
import zipfile

import pytest

import ccwf
from ccwf.integrations.flower import fab
from ccwf.job.files.shipping import check_and_pack
from ccwf.job.load import load_job
from tests.integrations.flower.app_folder import write_fab


def refusal(path):
    with pytest.raises(ccwf.ConfigError) as caught:
        load_job(path)
    (fault,) = caught.value.faults
    assert fault.startswith(f"{path}: ")
    return fault


def test_a_fab_is_the_same_bundle_as_the_folder_of_its_files_and_is_read_again_when_it_changes(app, tmp_path):
    for rate in (1, 2):
        path = write_fab(tmp_path / "demo.fab", app.write(config=f"lr = {rate}").files())
        spec, shipment = check_and_pack(path, {})
        assert (spec.name, spec.params) == ("demo", {"lr": rate})
        assert shipment.bundle == check_and_pack(app.path, {})[1].bundle


def test_the_files_must_be_those_of_the_manifest(app, tmp_path):
    files = app.files()
    path = tmp_path / "demo.fab"
    assert "does not have the hash" in refusal(write_fab(path, files | {"demo/__init__.py": b"1"}, listed=files))
    assert "does not list" in refusal(write_fab(path, files | {"more.py": b""}, listed=files))
    assert "it lacks 'more.py'" in refusal(write_fab(path, files, listed=files | {"more.py": b""}))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("pyproject.toml", files["pyproject.toml"])
    assert "it has no .info/CONTENT" in refusal(path)


def test_the_hash_in_its_name_must_be_its_own(app, tmp_path):
    path = write_fab(tmp_path / "someone.demo.1-0-0.00000000.fab", app.files())
    assert "its name says 00000000" in refusal(path)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert load_job(path.rename(tmp_path / f"someone.demo.1-0-0.{digest[:8]}.fab")).name == "demo"


@pytest.mark.parametrize("name", ["../out.py", "{tmp}/out.py", "a\\b.py", "Demo/x.py", "pyproject.toml/x", "a\x1b.py"])
def test_no_path_leaves_the_folder_or_clashes(app, tmp_path, name):
    assert "the path" in refusal(write_fab(tmp_path / "demo.fab", app.files() | {name.format(tmp=tmp_path): b""}))
    assert not (tmp_path / "out.py").exists()


def test_a_link_is_refused(app, tmp_path):
    link = zipfile.ZipInfo("link.py")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    path = write_fab(tmp_path / "demo.fab", app.files() | {link: b"x"}, listed=app.files() | {"link.py": b"x"})
    assert "'link.py' is a link" in refusal(path)


def test_sizes_are_limited(app, tmp_path, monkeypatch):
    monkeypatch.setattr(fab, "MAX_UNPACKED_BYTES", 2**20)
    monkeypatch.setattr(fab, "MAX_BYTES", 2**20)
    path = tmp_path / "demo.fab"
    files = app.files() | {"zeros.json": bytes(2**20)}
    assert "unpacks to more than 1 MiB" in refusal(write_fab(path, files))
    assert "larger than 1 MiB" in refusal(write_fab(path, files, compression=zipfile.ZIP_STORED))
    assert "compressed in a way" in refusal(write_fab(path, app.files(), compression=zipfile.ZIP_BZIP2))


def test_damage_anywhere_is_refused_in_words_or_changes_nothing(app, tmp_path):
    path = write_fab(tmp_path / "demo.fab", app.files())
    data = path.read_bytes()
    refused = 0
    for position in range(0, len(data), 3):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0xFF]) + data[position + 1 :])
        try:
            folder = fab.folder_of(path)
        except ccwf.ConfigError:
            refused += 1
        else:
            assert {name: (folder / name).read_bytes() for name in app.files()} == app.files()
    assert refused > len(data) // 6
