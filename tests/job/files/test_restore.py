"""A job's folder at a site, when its process starts again."""

import shutil

import pytest

from ccwf.job.files.bundle import pack
from ccwf.job.files.restore import restore_bundle
from tests.end_to_end.harness import files_in

SIGNED = {"job.yaml": b"name: a", "lib/net.py": b"net", "run.sh": b"run", "task.py": b"task"}
BUNDLE = pack((name, name == "run.sh", contents) for name, contents in SIGNED.items()).data


@pytest.fixture
def folder(tmp_path):
    restore_bundle(BUNDLE, tmp_path / "code")
    return tmp_path / "code"


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def test_what_the_job_wrote_stays_and_signed_files_return(folder):
    own = {"notes.csv": b"1", "lib/cache.npy": b"2", "outputs/epoch-1.pt": b"3", "outputs/task.py": b"a copy"}
    write(folder, own | {"__pycache__/task.cpython-311.pyc": b"stale"})
    (folder / "task.py").unlink()
    (folder / "run.sh").chmod(0o644)
    assert restore_bundle(BUNDLE, folder) == []
    assert files_in(folder) == SIGNED | own
    assert (folder / "run.sh").stat().st_mode & 0o100
    assert not (folder.parent / "work").exists()


@pytest.mark.parametrize(
    "name",
    [
        *("task.py", "lib/net.py", "numpy.py", "numpy.pyc", "task.abi3.so", "task/__init__.py", "lib/__init__.pyc"),
        *("lib/lib/net.py", "custom/task.py", "a.dist-info/entry_points.txt", "meta.json", "__pycache__/notes.txt"),
    ],
)
def test_what_could_pass_for_signed_code_is_set_aside_each_time(folder, name):
    for number in (1, 2):
        write(folder, {name: b"tas%d" % number})
        assert len(restore_bundle(BUNDLE, folder)) == 1
        assert files_in(folder) == SIGNED
    assert files_in(folder.parent / "work/set-aside") == {f"1/{name}": b"tas1", f"2/{name}": b"tas2"}


def test_nothing_is_written_through_a_link(folder, tmp_path):
    write(tmp_path / "outside", {"net.py": b"mine", "task.py": b"task"})
    shutil.rmtree(folder / "lib")
    (folder / "lib").symlink_to(tmp_path / "outside")
    (folder / "task.py").unlink()
    (folder / "task.py").symlink_to(tmp_path / "outside/task.py")
    assert restore_bundle(BUNDLE, folder) == ["lib", "task.py"]
    assert files_in(folder) == SIGNED
    assert files_in(tmp_path / "outside") == {"net.py": b"mine", "task.py": b"task"}
