"""Release 0.1.0, taken from git, beside today's code: each turns the other away, and the upgrade loses nothing."""

import compileall
import io
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

import ccwf
from tests.deployment.cluster import Cluster, Daemon
from tests.deployment.hands import Held, refusals
from tests.end_to_end import plain, toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, ROOT, run, started

COMMIT = "bcc6d24"
SITES = ("north", "south")
ROUNDS = 4


class OldRelease:
    """The `ccwf` command of 0.1.0, with the kits of a cluster."""

    def __init__(self, cluster):
        self._cluster = cluster
        home = cluster.directory / "release"
        archive = subprocess.run(
            ["git", "archive", COMMIT, "ccwf", "controllers", "executors"], cwd=ROOT, capture_output=True, check=False
        )
        if archive.returncode:
            pytest.skip(f"this checkout lacks the commit {COMMIT}, which is release 0.1.0")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(home, filter="data")
        for package in ("controllers", "executors"):
            (home / package).rename(home / "ccwf" / package)
        compileall.compile_dir(home, quiet=1)  # or each process would, where Python is told to write no bytecode
        self._options = {"program": sys.executable, "cwd": home, "env": os.environ | {"PYTHONPATH": str(home)}}

    def run(self, *arguments, code=0):
        return run("-m", "ccwf", *arguments, code=code, **self._options)

    def start(self, name):
        arguments = ("-m", "ccwf", "server" if name == "hub" else "site", self._cluster.kits / name)
        command = self._cluster.enter_context(started(*arguments, stdout=subprocess.DEVNULL, **self._options))
        self._cluster.daemons[name] = Daemon(command)
        return self._cluster.daemons[name]

    def submit(self, held):
        return self.run("submit", held.folder, "--kit", self._cluster.kits / "lead").out.strip()

    def console(self, command, code=0):
        return self.run("admin", self._cluster.kits / "lead", "-c", command, code=code)


def test_a_federation_that_0_1_0_left_in_mid_job_is_upgraded_and_reaches_the_same_weights(tmp_path):
    with Cluster(tmp_path, (*SITES, "west")) as cluster:
        old = OldRelease(cluster)
        shutil.rmtree(cluster.kits)
        old.run("provision", tmp_path / "project.yml", "-o", cluster.kits)
        with (cluster.kits / "hub" / "settings.yaml").open("a") as settings:
            settings.write(f"bind: 127.0.0.1:{cluster.port}\n")
        for daemon in [old.start(name) for name in ("hub", *SITES)]:
            daemon.says("is connected")

        held = cluster.enter_context(Held(tmp_path / "held", rounds=ROUNDS, held_round=2))
        aborted = old.submit(held)
        held.entered.wait(len(SITES))
        old.console(f"abort_job {aborted}")
        running = old.submit(held)
        held.entered.wait(len(SITES))
        queued = old.submit(held)

        behind = "it runs ccwf 0.1 and this machine runs 0.2, so it needs an upgrade to 0.2"
        cluster.start("west", wait=False).daemons["west"].says(behind)
        with pytest.raises(ccwf.NotAuthorized, match=behind):
            cluster.connect()

        assert cluster.stop("hub", "west", *SITES) == [0] * 4
        held.release()
        cluster.start("hub")
        ahead = "it runs ccwf 0.2 and this machine runs 0.1, so upgrade ccwf here to 0.2"
        old.start("north").says(ahead)
        assert ahead in old.console("list_jobs", code=1).err
        boss, lead = cluster.connect("boss"), cluster.connect("lead")
        states = {site["name"]: (site["state"], site["version"]) for site in boss.get_system_info()["sites"]}
        assert (states["north"], states["south"]) == (("needs an upgrade", "0.1"), ("not connected", None))
        assert {("north", "connect", ""), ("lead", "connect", "")} <= set(refusals(boss))
        cluster.daemons["hub"].says("it runs ccwf 0.1 and the server runs 0.2, so north needs an upgrade")

        cluster.stop("north")
        cluster.start(*SITES)
        for site in SITES:  # 0.1.0 had accepted the other two, which so need no approval
            cluster.daemons[site].says(f"job {queued} (toy) of lead waits for approval")
        assert boss.get_connected_client_list() == list(SITES)
        cluster.connect("steward").resume_job(aborted)  # not its submitter, so the sites confirm it
        initial = toy.initial_model(ccwf.Context(params={"size": toy.SMALL}))
        expected = plain.swarm(toy.train, initial, SITES, ROUNDS).models[-1]
        for job in (running, aborted, queued):
            for site in SITES if job == queued else ():
                run("owner", cluster.kits / site, "-c", f"approve_job {queued}")
            assert lead.wait_for_job(job, PATIENCE).status == COMPLETED
            plain.assert_same(lead.download_job_result(job, tmp_path / job).model(), expected)
        assert [event["kind"] for event in lead.wait_for_job(running).events] == ["server_restarted"]
