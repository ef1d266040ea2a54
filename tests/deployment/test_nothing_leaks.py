"""A careless user runs jobs on a deployment with default settings. A marker is in everything private."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ccwf
from tests.cli import inline
from tests.deployment.cluster import Cluster, Daemon
from tests.deployment.hands import policy
from tests.end_to_end.harness import COMPLETED, PATIENCE, files_in, started, write_job
from tests.support import with_outputs

MARKER = re.compile(rb"MARKED-([a-z]+)")
# The code travels, so it spells out no marker.
CODE = """
import logging, warnings

def initial_model(ctx):
    return {"w": np.zeros(2), "private": np.frombuffer(b"MARKED" + b"-model", np.uint8)}

def train(weights, ctx):
    if ctx.site == "south":
        (file,) = ctx.data.iterdir()
        row = file.read_text().splitlines()[-1]
        print(row, file, os.environ["DB_PASSWORD"])
        warnings.warn(row)
        logging.error(row)
        ctx.state["last"] = row
        (ctx.workdir / "cache.txt").write_text(row)
        match ctx.params["mistake"]:
            case "conversion":
                float(row)
            case "own error":
                raise ccwf.Error(f"{row} in {file}, as {os.environ['DB_PASSWORD']}") from ValueError(row)
            case "state":
                ctx.state[row] = object()
            case "table":
                ctx.table(file)
    return ccwf.Result(weights=weights | {"w": weights["w"] + 1}, examples=2)

def evaluate(weights, ctx):
    return ccwf.Result(metrics={"score": 1})
"""
SCRIPT = """
import os, sys, time
if "DB_PASSWORD" in os.environ:
    print(os.environ["DB_PASSWORD"], file=sys.stderr)
    int(os.environ["DB_PASSWORD"])
time.sleep(600)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """south has the private things. The daemons start with a umask that closes nothing."""
    home = tmp_path_factory.mktemp("leaks")
    (data := home / "MARKED-directory").mkdir()
    (data / "MARKED-name of a patient.csv").write_text("name,age\nAda,61\nMARKED-row,62,a cell too many\n")
    with Cluster(home, ("north", "south")) as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.configure("south", data=str(data))
        arguments = Path(__file__).with_name("recording.py"), home / "traffic", cluster.kits / "hub"
        umask = os.umask(0)
        try:
            server = cluster.enter_context(started(*arguments, program=sys.executable, stdout=subprocess.DEVNULL))
            cluster.daemons["hub"] = Daemon(server)
            cluster.daemons["hub"].says("listens on")
            cluster.start("north")
            patch.setenv("DB_PASSWORD", "MARKED-environment")
            cluster.start("south")
        finally:
            os.umask(umask)
        yield cluster


@pytest.fixture
def folder(tmp_path):
    folder = write_job(tmp_path, CODE, [{"use": "swarm", "num_rounds": 2}], {"mistake": "none"})
    (folder / ".env").write_text("TOKEN=MARKED-dotenv")
    (folder / "explore.ipynb").write_text('{"cells": [{"outputs": ["MARKED-notebook"]}]}')
    (folder / ".gitignore").write_text("exports/\n# MARKED-gitignore")
    (folder / "task.py~").write_text("MARKED-backup")
    (folder / "nohup.out").write_text("MARKED-output")
    (folder / "exports").mkdir()
    (folder / "exports/MARKED-export.txt").write_text("MARKED-export")
    return folder


def finished(admin, folder, **overrides):
    return admin.wait_for_job(admin.submit_job(folder, overrides), PATIENCE)


def markers_seen(cluster, jobs):
    """The kinds of marker that each party can find, of those that have any."""
    commands = ["list_jobs -d", "show_errors", "check_status server", "sys_info"]
    commands += [f"{command} {job} all" for job in jobs for command in ("show_errors", "get_job_log")]
    member = inline.ccwf("admin", cluster.kits / "member", *(word for line in commands for word in ("-c", line)))
    events = [event for job in jobs for event in cluster.connect("member").follow(job)]
    north = files_in(cluster.kits / "north")
    for name in north:
        if re.match("jobs/[^/]+/(models|recovery)/", name):  # a site of the job has its models by right
            north[name] = north[name].replace(b"MARKED-model", b"")
    views = {
        "the server's files": repr(files_in(cluster.kits / "hub")) + "".join(cluster.daemons["hub"].lines),
        "the server's traffic": repr((cluster.directory / "traffic").read_bytes()),
        "another site": repr(north) + "".join(cluster.daemons["north"].lines),
        "a member": member.stdout + member.stderr + repr(events),
    }
    found = {party: {kind.decode() for kind in MARKER.findall(view.encode())} for party, view in views.items()}
    return {party: kinds for party, kinds in found.items() if kinds}


def test_the_server_gets_no_byte_of_an_output_and_no_hash_to_test_a_guess_with(cluster, tmp_path):
    lead = cluster.connect("lead")
    result = finished(lead, with_outputs.write(tmp_path))
    downloaded = lead.download_job_result(result.job_id, tmp_path / "fetched")
    assert downloaded.output("count")["secret"] == with_outputs.SECRET
    assert downloaded.output("table")["seen/by site.txt"].read_text() == f"{with_outputs.SECRET} at both"

    hashes = [workflow["output"]["sha256"] for workflow in downloaded.workflows[:2]]
    private = [*(text.encode() for text in (with_outputs.SECRET, "by site.txt", *hashes)), *map(bytes.fromhex, hashes)]
    seen = b"".join([*files_in(cluster.kits / "hub").values(), (cluster.directory / "traffic").read_bytes()])
    assert [part for part in private if part in seen] == []
    assert b"output-1" in seen


def test_no_marker_reaches_the_server_another_site_or_a_member_until_the_defaults_are_loosened(cluster, folder):
    lead = cluster.connect("lead")
    results = [finished(lead, folder)]
    assert results[0].status == COMPLETED
    downloaded = lead.download_job_result(results[0].job_id, folder / "last-week")
    assert downloaded.model("last")["private"].tobytes() == b"MARKED-model"

    (folder / "patients.csv").write_text("MARKED-table")
    with pytest.raises(ccwf.ConfigError, match=r"submit refuses patients\.csv"):
        lead.submit_job(folder)
    (folder / "patients.csv").unlink()
    shutil.copytree(cluster.kits / "ca", folder / "ca")
    with pytest.raises(ccwf.ConfigError, match="never travels"):
        lead.submit_job(folder)
    shutil.rmtree(folder / "ca")

    results += [finished(lead, folder, mistake=mistake) for mistake in ("conversion", "own error", "state", "table")]
    command = write_job(folder.parent / "command", executor={"command": "python train.py"})
    (command / "train.py").write_text(SCRIPT)
    results.append(finished(lead, command))
    said = [
        r"ValueError \(task\.py:\d+\)",
        r"Error \(task\.py:\d+\)",
        r"a value in ctx\.state is a object",
        r"a table: row 3 has more cells",
        r"the command for train\.py exited with code 1: ValueError \(train\.py:5\)",
    ]
    for result, start in zip(results[1:], said, strict=True):
        assert result.error["site"] == "south"
        place = rf"jobs/{result.job_id}/log\.jsonl of its kit or state folder"
        assert re.match(rf"{start}.* in {place}\.$", result.error["message"])
    jobs = [result.job_id for result in results]
    assert markers_seen(cluster, jobs) == {}
    assert b"MARKED-row" in (cluster.kits / "south/jobs" / jobs[1] / "log.jsonl").read_bytes()

    for kit in ("hub", "north", "south"):
        paths = [cluster.kits / kit, *(cluster.kits / kit).rglob("*")]
        assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths} == {(True, 0o700), (False, 0o600)}

    # The same search does find what is let out.
    (folder / ".ccwfignore").write_text("!.env\n!*.ipynb\n!exports/\n!last-week/")
    with policy(cluster, "south", share_logs=True):
        seen = markers_seen(cluster, [finished(lead, folder, mistake="own error").job_id])
    of_the_site = {"row", "name", "directory", "environment"}
    of_the_folder = {"dotenv", "notebook", "export", "model"}
    assert seen["the server's files"] == seen["the server's traffic"] == of_the_site | of_the_folder
    assert seen["another site"] >= of_the_folder
    assert seen["a member"] == of_the_site
