import shutil
from pathlib import Path

import pytest

from tests.job.folder import Folder


class Copy(Folder):
    """A copy of one of the folders in jobs/, to change and load."""

    def __init__(self, name, parent):
        super().__init__(shutil.copytree(Path(__file__).with_name("jobs") / name, parent / name))

    def change(self, pattern, old, new):
        """Replace `old` in the first file that matches, and return its place as a fault gives it."""
        path = min(self.path.rglob(pattern))
        before, found, after = path.read_text().partition(old)
        assert found, old
        path.write_text(before + new + after)
        return f"{path.relative_to(self.path)}:{len(before.split(chr(10)))}: "


@pytest.fixture
def launcher(tmp_path):
    return Copy("launcher-2.4", tmp_path)


@pytest.fixture
def per_site(tmp_path):
    return Copy("per-site-2.6", tmp_path)


@pytest.fixture
def toy(tmp_path):
    return Copy("toy-2.9", tmp_path)
