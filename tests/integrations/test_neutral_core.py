"""The core reaches other federated frameworks through `ccwf.job.integration` alone, and names none of them."""

import re
from pathlib import Path

import pytest

from ccwf.job.integration import integrations

ROOT = Path(__file__).parents[2]
CORE = ("ccwf", "controllers", "executors")
NAMES = {"nvflare", "flare", "flower", "flwr", *(integration.name for integration in integrations())}


def frameworks_in(text):
    """The frameworks that are a word of the text, or of an identifier in it such as `load_flwr` or `FlowerApp`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)
    return NAMES & {word.lower() for word in words}


def test_no_file_outside_the_integrations_names_another_framework():
    paths = [path.relative_to(ROOT) for top in CORE for path in (ROOT / top).rglob("*") if path.is_file()]
    core = [path for path in paths if not path.is_relative_to("ccwf/integrations") and path.suffix != ".pyc"]
    assert Path("ccwf/job/load.py") in core
    found = {str(path): frameworks_in(f"{path} {(ROOT / path).read_text('utf-8', 'replace')}") for path in core}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("text", ["in NVFlare's formats", "import nvflare.client", "FlowerApp", "load_flwr", "FLWR"])
def test_a_name_is_noticed_in_any_spelling(text):
    assert frameworks_in(text)


def test_a_word_that_only_contains_a_name_is_not_one():
    assert not frameworks_in("except OverflowError:")
