import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path for path in Path(__file__).with_name("samples").iterdir() if path.is_dir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def sample(request, tmp_path):
    """A copy of what one release stored."""
    return shutil.copytree(request.param, tmp_path / "sample")


@pytest.fixture
def jobs(sample):
    return json.loads((sample / "jobs.json").read_text())
