import hashlib
import os
import shutil
import struct

import pytest

import ccwf
from ccwf.job.files.bundle import extract_bundle, make_bundle
from ccwf.job.files.folder import WORKSPACE_MARKER


def extras(job):
    """The files that arrive at a site, beyond the two that every job has."""
    target = job.path.parent / "site"
    extract_bundle(make_bundle(job.path).data, target)
    return {str(path.relative_to(target)) for path in target.rglob("*") if path.is_file()} - {"job.yaml", "task.py"}


def forged(*names, version=1):
    entries = [struct.pack(">?HQ", False, len(name), 1) + name + b"x" for name in names]
    return b"ccwf-bundle" + struct.pack(">BI", version, len(names)) + b"".join(entries)


def test_the_format_is_fixed_since_sites_approve_its_hash(tmp_path):
    for name in ("job.yaml", "a"):
        (tmp_path / name).write_text("x")
    made = make_bundle(tmp_path)
    assert made.data == forged(b"a", b"job.yaml")
    assert made.digest == hashlib.sha256(made.data).hexdigest()


def test_only_names_contents_and_the_executable_bit_count(job, tmp_path):
    digest = make_bundle(job.path).digest
    copy = shutil.copytree(job.path, tmp_path / "copy")
    os.utime(copy / "task.py", (0, 0))
    (copy / "task.py").chmod(0o600)
    (copy / "empty").mkdir()
    assert make_bundle(copy).digest == digest
    (copy / "task.py").chmod(0o700)
    assert make_bundle(copy).digest != digest


def test_an_unpacked_bundle_bundles_to_the_same_bytes(job, tmp_path):
    job.add("bin/größe 1.sh", "#!/bin/sh").chmod(0o755)
    job.add("empty.txt")
    made = make_bundle(job.path)
    extract_bundle(made.data, tmp_path / "site")
    assert make_bundle(tmp_path / "site") == made
    assert os.access(tmp_path / "site/bin/größe 1.sh", os.X_OK)


def test_caches_environments_and_workspaces_are_left_out(job):
    for name in (".git/HEAD", "lib/__pycache__/a.pyc", "env/pyvenv.cfg", f"runs/a/{WORKSPACE_MARKER}", "runs/a/model"):
        job.add(name)
    job.add("lib/a.py")
    (job.path / "env/python").symlink_to(job.path.parent)
    assert extras(job) == {"lib/a.py"}


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("data/", {"a.csv", "lib/b.csv"}),
        ("\ufeff*.csv\r\n# comment\r\n!/a.csv\r\n", {"a.csv"}),
        ("data/*\n!data/keep.csv", {"a.csv", "lib/b.csv", "data/keep.csv"}),
        ("data/**\n!data/keep.csv", {"a.csv", "lib/b.csv", "data/keep.csv"}),
        ("d*\nl*\n!lib/", {"a.csv", "lib/b.csv"}),
        ("data\n!data/keep.csv", {"a.csv", "lib/b.csv"}),
        ("*\n!*/\n!b.csv\n!job.yaml", {"lib/b.csv"}),
    ],
)
def test_ccwfignore_works_as_gitignore_does(job, rules, kept):
    for name in ("a.csv", "lib/b.csv", "data/keep.csv", "data/big.csv"):
        job.add(name)
    job.add(".ccwfignore", rules)
    assert extras(job) == kept


@pytest.mark.parametrize(("rules", "words"), [("*.yaml", "leaves out job.yaml"), ("data\\", "ccwfignore")])
def test_a_ccwfignore_that_cannot_be_meant_is_refused(job, rules, words):
    job.add(".ccwfignore", rules)
    with pytest.raises(ccwf.ConfigError, match=words):
        make_bundle(job.path)


def test_a_link_within_the_folder_arrives_as_a_copy(job):
    job.add("lib/a.py")
    (job.path / "b.py").symlink_to("lib/a.py")
    (job.path / "again").symlink_to("lib")
    assert extras(job) == {"lib/a.py", "b.py", "again/a.py"}


def test_all_that_cannot_go_in_is_listed_and_can_be_ignored(job):
    for name, target in {"odd-out": "..", "odd-broken": "nowhere", "odd-circle": ".", "odd-self": "odd-self"}.items():
        (job.path / name).symlink_to(target)
    os.mkfifo(job.path / "odd-pipe")
    job.add("odd\x1bname")
    with pytest.raises(ccwf.ConfigError) as caught:
        make_bundle(job.path)
    assert len(caught.value.faults) == 6
    assert all(fault.isprintable() for fault in caught.value.faults)
    job.add(".ccwfignore", "odd*")
    assert extras(job) == set()


def test_an_oversized_folder_is_refused_with_its_largest_files(job):
    os.truncate(job.add("data/big.bin"), 400 * 2**20)
    os.truncate(job.add("next.bin"), 200 * 2**20)
    with pytest.raises(ccwf.ConfigError, match=r"data/big.bin \(400.0 MiB\), next.bin \(200.0 MiB\).*\.ccwfignore"):
        make_bundle(job.path)


def test_too_many_files_are_refused_at_both_ends(job, tmp_path, monkeypatch):
    for module in ("bundle", "folder"):
        monkeypatch.setattr(f"ccwf.job.files.{module}.MAX_PATHS", 3)
    for number in range(5):
        job.add(f"images/{number}.png")
    with pytest.raises(ccwf.ConfigError, match="'images'"):
        make_bundle(job.path)
    for data in (forged(b"a", b"b", b"c", b"d"), forged(b"a/b/c/d")):
        with pytest.raises(ccwf.Error, match="more than 3"):
            extract_bundle(data, tmp_path / "site")


@pytest.mark.parametrize(
    "name",
    [
        *(b"../up", b"a/../../up", b"", b".", b"b/", b"b//c", b"..\\up", b"a\0", b"a\n", b"\xff", b"x" * 600),
        *(b"d/" * 40 + b"x", b"first", b"FIRST", b"first/below"),
    ],
    ids=lambda name: repr(name[:20]),
)
def test_a_bundle_with_a_bad_path_writes_nothing(tmp_path, name):
    with pytest.raises(ccwf.Error):
        extract_bundle(forged(b"first", name), tmp_path / "deep/site")
    assert not list(tmp_path.iterdir())


def test_an_absolute_path_writes_nothing(tmp_path):
    with pytest.raises(ccwf.Error):
        extract_bundle(forged(bytes(tmp_path / "outside")), tmp_path / "site")
    assert not list(tmp_path.iterdir())


def test_a_cut_or_padded_bundle_writes_nothing(tmp_path):
    whole = forged(b"a", b"b")
    for data in [*(whole[:length] for length in range(len(whole))), whole + b"x"]:
        with pytest.raises(ccwf.Error, match="damaged"):
            extract_bundle(data, tmp_path / "site")
    assert not list(tmp_path.iterdir())


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    with pytest.raises(ccwf.Error, match="Upgrade"):
        extract_bundle(forged(version=2), tmp_path)


def test_a_link_already_in_the_target_is_not_followed(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/link").symlink_to(tmp_path)
    with pytest.raises(ccwf.Error, match="not empty"):
        extract_bundle(forged(b"link/outside"), tmp_path / "site")
    assert not (tmp_path / "outside").exists()
