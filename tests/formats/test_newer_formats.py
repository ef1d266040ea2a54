"""Each stored format has a number, and a file from a later release is refused by it, and left as it is."""

import re
import sqlite3
from contextlib import closing
from unittest.mock import patch

import pytest

import ccwf
from ccwf.job.files.bundle import files_of
from ccwf.job_store.store import Store
from ccwf.kit import keys
from ccwf.kit.kit import open_kit
from ccwf.kit.provision import provision
from ccwf.kit.roster import Roster
from ccwf.site.job_records import SiteJobRecords
from ccwf.tensors.snapshot_file import read_snapshot

LATER = 99
REFUSAL = rf"has format {LATER}, and this \w+ reads .*\. Upgrade ccwf\."


def in_text(path):
    text, count = re.subn(r'(format(?:":)? ?)\d+', rf"\g<1>{LATER}", path.read_text(), count=1)
    assert count
    path.write_text(text)


def in_header(path):
    data = bytearray(path.read_bytes())
    data[len(b"ccwf-bundle")] = LATER
    path.write_bytes(data)


def in_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {LATER}")


def simulate(marker, resume):
    ccwf.simulate(marker.parents[1] / "job", workspace=marker.parent, overrides={"stop": "hang"}, resume=resume)


@pytest.mark.parametrize(
    ("pattern", "renumber", "read"),
    [
        ("kits/north/kit.json", in_text, lambda path: open_kit(path.parent, "site")),
        ("kits/north/keys.json", in_text, lambda path: open_kit(path.parent, "site")),
        ("kits/hub/roster.json", in_text, lambda path: Roster.watch(open_kit(path.parent, "server"))),
        ("kits/ca/authority.json", in_text, lambda path: provision(path.parents[2] / "project.yml", path.parents[1])),
        ("kits/hub/jobs.db", in_sqlite, Store),
        ("kits/hub/bundles/*", in_header, lambda path: files_of(path.read_bytes())),
        ("kits/north/jobs/*/job.json", in_text, lambda path: SiteJobRecords(lambda job: path.parent).get("")),
        ("kits/north/jobs/*/recovery/checkpoint-*", in_header, read_snapshot),
        ("kits/north/jobs/*/recovery/state-*", in_header, read_snapshot),
        ("downloads/completed/result.json", in_text, lambda path: ccwf.JobResult.load(path.parent)),
        ("workspace/.ccwf-workspace", in_text, lambda path: simulate(path, resume=True)),
        ("workspace/.ccwf-workspace", in_text, lambda path: simulate(path, resume=False)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_later_format_is_refused(sample, pattern, renumber, read):
    renumber(path := min(sample.glob(pattern)))
    before = path.read_bytes()
    with pytest.raises(ccwf.Error, match=REFUSAL):
        read(path)
    assert path.read_bytes() == before


def test_a_later_signing_request_is_refused(tmp_path):
    with patch.object(keys, "_CURVE_PREFIX", bytes.fromhex(f"30250201{LATER:02x}0420")):
        keys.keygen("east", tmp_path)
    with pytest.raises(ccwf.Error, match=REFUSAL):
        keys.read_request(tmp_path / "east.csr", "east")
