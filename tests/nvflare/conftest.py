import shutil
from pathlib import Path

import pytest

import ccwf
from ccwf.job.load import load_job
from ccwf.job.overrides import parse_flags


class Folder:
    """A copy of one of the folders in jobs/, to change and load."""

    def __init__(self, name, parent):
        self.path = shutil.copytree(Path(__file__).with_name("jobs") / name, parent / name)

    def change(self, pattern, old, new):
        """Replace `old` in the first file that matches, and return its place as a fault gives it."""
        path = min(self.path.rglob(pattern))
        before, found, after = path.read_text().partition(old)
        assert found, old
        path.write_text(before + new + after)
        return f"{path.relative_to(self.path)}:{len(before.split(chr(10)))}: "

    def load(self, *flags, sites=None):
        return load_job(self.path, parse_flags(flags), sites)

    def faults(self, *flags, sites=None):
        with pytest.raises(ccwf.ConfigError) as caught:
            self.load(*flags, sites=sites)
        return [fault.removeprefix(f"{self.path}/") for fault in caught.value.faults]


@pytest.fixture
def launcher(tmp_path):
    return Folder("launcher-2.4", tmp_path)


@pytest.fixture
def per_site(tmp_path):
    return Folder("per-site-2.6", tmp_path)


@pytest.fixture
def toy(tmp_path):
    return Folder("toy-2.9", tmp_path)
