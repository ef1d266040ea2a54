"""Every block of the manual does what it should. tests/docs/reader.py has the rules."""

import shutil
from contextlib import ExitStack

import pytest

from tests.docs.pages import MANUAL, blocks
from tests.docs.reader import Reader
from tests.end_to_end.harness import ROOT

pytestmark = pytest.mark.timeout(300)  # the first test to need the tutorial waits for it

TUTORIAL = ("first-run.md", "deploying.md")
AFTER_TUTORIAL = ("console.md", "experiments.md", "python.md", "recovery.md", "results.md", "starting-from.md")
# The files that a page assumes its reader to have.
OWN_FILES = {"nvflare.md": {"my-job": ROOT / "tests/integrations/nvflare/jobs/toy-2.9"}}


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Its daemons serve the pages that build on it."""
    with ExitStack() as stack:
        reader = Reader(tmp_path_factory.mktemp("tutorial"), stack)
        for name in TUTORIAL:
            reader.follow(ROOT / "docs/tutorials" / name)
        yield reader
    assert "Traceback" not in "".join(line for daemon in reader.daemons for line in daemon.lines)
    shutil.rmtree(reader.directory)


def test_the_tutorial_ends_with_a_downloaded_model(tutorial):
    assert len(tutorial.daemons) == 4
    assert (tutorial.directory / "out/models/best.safetensors").is_file()


@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if page.name not in TUTORIAL and any(not block.excuse for block in blocks(page))],
    ids=lambda page: page.name,
)
def test_a_page_runs(page, tmp_path, request):
    folders = OWN_FILES.get(page.name, {})
    if page.name in AFTER_TUTORIAL:
        earlier = request.getfixturevalue("tutorial").directory
        folders = {name: earlier / name for name in ("mine", "data", "runs", "kits/lead@example.org")}
    for name, source in folders.items():
        shutil.copytree(source, tmp_path / name)
    with ExitStack() as stack:
        Reader(tmp_path, stack).follow(page)
    shutil.rmtree(tmp_path)  # each report.html has 5 MB


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("```\nsome output\n```", "cannot be run"),
        ("```yaml\nsites: 2\n```", "cannot be run"),
        ("```yaml\n# project.yml\nnam: hearts\n```", "Did you mean 'name'"),
        ("```sh\nccwf check missing\n```", "no such folder"),
        ("1. Then:\n\n   ```sh\n   false | true\n   ```", "exit code 1, not 0"),
        ("```python\nimport ccwf\nccwf.simulat\n```", "simulat"),
    ],
    ids=["no language", "no file name", "yaml", "ccwf", "indented shell", "python"],
)
def test_a_wrong_or_unmarked_block_is_caught(tmp_path, block, complaint):
    (page := tmp_path / "page.md").write_text(f"# Page\n\n{block}\n")
    with ExitStack() as stack, pytest.raises(Exception, match=complaint):
        Reader(tmp_path, stack).follow(page)
