"""`python -m tests.formats.write` stores a sample of every format in tests/formats/samples/<this release>."""

import json
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import ccwf
from ccwf.kit.keys import keygen
from ccwf.kit.project import read_project
from ccwf.kit.provision import provision
from tests.end_to_end.harness import COMPLETED, PATIENCE, ROOT, files_in, started
from tests.formats.daemons import ADMIN, running

HERE = Path(__file__).parent
ENV = os.environ | {"CCWF_WRITING_SAMPLES": "1", "PYTHONDONTWRITEBYTECODE": "1"}
CENTURY = 36525  # days
PROJECT = f"""\
name: throw-away-keys-for-tests
participants:
  - {{name: hub, type: server, host: 127.0.0.1}}
  - {{name: north, type: site, org: one}}
  - {{name: south, type: site, org: two}}
  - {{name: west, type: site, request: west/west.csr}}
  - {{name: {ADMIN}, type: admin, org: one, role: project_admin}}
"""
POLICY = f"  submitters: [{ADMIN}]\n  download: any\nmax_jobs: 2\n"


def write_kits(home):
    keygen("west", home / "west")
    (home / "project.yml").write_text(PROJECT)
    project = replace(read_project(home / "project.yml"), valid_days=CENTURY)  # more than a project.yml may ask for
    with (
        patch("ccwf.kit.authority_store._ROOT_DAYS", 2 * CENTURY),
        patch("ccwf.kit.provision.read_project", lambda _: project),
    ):
        provision(home / "project.yml", home / "kits")
    with (home / "kits/north/settings.yaml").open("a") as settings:
        settings.write(POLICY)


def write_deployed_jobs(home):
    jobs = {}
    with running(home / "kits", env=ENV) as admin:
        for name, stop in {"completed": "none", "failed": "fail", "deleted": "fail"}.items():
            jobs[name] = admin.submit_job(home / "job", {"stop": stop})
            assert (admin.wait_for_job(jobs[name], PATIENCE).status == COMPLETED) == (stop == "none")
        for name in ("completed", "failed"):
            admin.download_job_result(jobs[name], home / "downloads" / name)
        admin.delete_job(jobs["deleted"])
        admin.disable_client("west")
        jobs["interrupted"] = admin.submit_job(home / "job", {"stop": "hang"})
        events = admin.follow(jobs["interrupted"], PATIENCE)
        next(event for event in events if isinstance(event, ccwf.RoundFinished) and event.round == 1)
    (home / "jobs.json").write_text(json.dumps(jobs, indent=2) + "\n")


def write_workspace(home):
    with started("simulate", "job", "-w", "workspace", "--set", "stop=hang", cwd=home, env=ENV) as command:
        next(line for line in command.stdout if "round 1 " in line)
        command.send_signal(signal.SIGINT)
        assert command.finish().returncode == 130


def tidy(home):
    """Drop the reports, which are large and never read back, and take this machine's paths out of the logs."""
    for report in list(home.rglob("report.html")):
        report.unlink()
    paths = sorted(map(str, (home, ROOT, sys.prefix, sys.base_prefix)), key=len, reverse=True)
    for log in home.rglob("log.jsonl"):
        for path in paths:
            log.write_text(log.read_text().replace(path, "..."))
    assert [name for name, data in files_in(home).items() if any(path.encode() in data for path in paths)] == []


def main():
    target = HERE / "samples" / ccwf.__version__
    if target.exists():
        sys.exit(f"{target} exists, and the samples of a release never change.")
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch).resolve()
        shutil.copytree(HERE / "job", home / "job", ignore=shutil.ignore_patterns("__pycache__"))
        write_kits(home)
        write_deployed_jobs(home)
        write_workspace(home)
        tidy(home)
        shutil.copytree(home, target)


if __name__ == "__main__":
    main()
