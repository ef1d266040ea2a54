"""`download_job --files` from real daemons. north has `outputs: true`, south has the default, and west is away."""

import hashlib
import json

import pytest

from ccwf.gate.record import read_entries
from tests.cli.inline import ccwf
from tests.end_to_end.harness import PATIENCE, files_in, write_job

CODE = """
def train(weights, ctx):
    ctx.output(f"plots/patient-{4700 + 11}.txt").write_text(f"{ctx.site} in round {ctx.round}")
    (ctx.workdir / "private").write_text("rows")
    return toy.train(weights, ctx)
"""
NAME = "plots/patient-4711.txt"


@pytest.fixture
def north_policy(cluster):
    def configure(**rules):
        cluster.configure("north", policy={"share_logs": True, "outputs": True} | rules)

    configure()
    yield configure
    configure(outputs=False)


def test_files_come_from_the_site_that_allows_it_and_the_others_are_named(cluster, admin, north_policy, tmp_path):
    swarm = {"use": "swarm", "num_rounds": 2, "min_clients": 2, "result_clients": ["north"]}
    job = admin.submit_job(write_job(tmp_path, CODE, [swarm], sites=["west", "south", "north"]))
    result = admin.wait_for_job(job, PATIENCE)
    assert result.error is None
    stay = [(each["site"], each["message"]) for each in result.warnings if "stay at the site" in each["message"]]
    assert [(site, "outputs: false" in message) for site, message in stay] == [("south", True)]

    admin.download_job_result(job, folder := tmp_path / "fetched")
    assert not (folder / "files").exists()
    shown = ccwf("admin", cluster.kits / "boss", "-c", f"download_job {job} {folder} --files", code=1)
    assert files_in(folder / "files") == {f"north/{NAME}": b"north in round 1"}
    assert f"Files: {folder}/files (1 from 1 site)" in shown.stdout
    assert "south refused: its policy (outputs: false)" in shown.stderr
    assert "the files of west were not downloaded: the site west is not connected." in shown.stderr

    sent = [entry for entry in read_entries(cluster.kits / "north" / "sent", job) if entry.kind == "file"]
    assert [(entry.to, entry.about) for entry in sent] == [
        ("boss", "the list of its files"),
        ("boss", f"the file {NAME}"),
    ]
    assert (sent[1].bytes, sent[1].digest) == (16, f"sha256:{hashlib.sha256(b'north in round 1').hexdigest()}")
    trail = [
        (row["target"], row["outcome"][:4]) for row in admin.get_audit_trail() if row["action"] == "download files"
    ]
    assert trail == [(f"{job} south", "refu"), (f"{job} north", "done")]
    assert not [path for path, data in files_in(cluster.kits / "hub").items() if b"patient-4711" in data]
    assert "patient-4711" not in admin.get_job_logs(job, "north")
    cluster.daemons["north"].says(f"boss downloads from job {job}: its files")
    assert not [each for each in cluster.daemons["north"].lines if f"{job}: file" in each]

    for rules, reason in (({"min_examples": 5}, "min_examples: 5"), ({"download": ["lead"]}, "boss is not listed")):
        north_policy(**rules)
        with pytest.warns() as notes:
            admin.download_job_result(job, tmp_path / "refused", files=True)
        assert any("the files of north" in str(note.message) and reason in str(note.message) for note in notes)
        assert not (tmp_path / "refused" / "files").exists()
    north_policy()

    admin.delete_job(job)
    assert files_in(cluster.kits / "north" / "jobs" / job / "work") == {f"ccwf-files/{NAME}": b"north in round 1"}
    review = ccwf("owner", cluster.kits / "south", "-c", f"show_job {job}").stdout
    assert f"16  {NAME}\nThey stay at this site: its policy (outputs: false)" in review
    written = json.loads(ccwf("owner", cluster.kits / "north", "--json", "-c", f"show_job {job}").stdout)[
        "written_files"
    ]
    assert (written["may_leave"], written["files"]) == (True, [{"name": NAME, "bytes": 16}])
