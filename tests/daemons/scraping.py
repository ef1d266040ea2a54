"""Asking a daemon's port for metrics, and the blocks of the page that describes it."""

import shutil
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.docs.pages import blocks
from tests.end_to_end.harness import PATIENCE, ROOT

PAGE = ROOT / "docs/how-to/operating.md"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs the programs prometheus and promtool"
)


def get(address, path, method="GET"):
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Metrics:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def value(self, name, /, **labels):
        """That of the one series of `ccwf_NAME` which has these labels, or None."""
        values = [s.value for s in self.samples if s.name == f"ccwf_{name}" and labels.items() <= s.labels.items()]
        assert len(values) <= 1
        return values[0] if values else None


def scrape(address):
    status, text = get(address, "/metrics")
    assert status == 200, text
    return Metrics(text)


def from_the_page(name):
    """The text of the block whose first line ends in that file's name."""
    (text,) = [block.text for block in blocks(PAGE) if block.text.partition("\n")[0].endswith(name)]
    return text
