"""One federation that has stored a file of each kind, for the tests that need real daemons."""

import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

import ccwf
from ccwf.job_store.store import Store
from ccwf.server.backup import back_up
from ccwf.site.budget.account import Account
from ccwf.storage.sum_journal import begin_journal
from tests.cli import inline
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import PATIENCE, write_job

_CODE = """
from ccwf.controllers import Swarm


class WithOutput(Swarm):
    class client(Swarm.client):
        async def commit(self, *given, **named):
            await super().commit(*given, **named, output={"counts": np.arange(3)})


def train(weights, ctx):
    if ctx.round == 1:
        for step in range(1000):
            print(f"\\rstep {step}", end="")
        print()
        raise ValueError("on purpose")
    for _ in range(100):
        print("x" * 15_000)
    ctx.state["steps"] = 1
    return toy.train(weights, ctx)
"""


@dataclass
class Stored:
    """The daemons, with a job that has failed after a commit and one that waits for north's owner."""

    cluster: Cluster
    admin: ccwf.Admin
    failed: str
    waiting: str
    backups: Path
    jobs: dict
    """As the server has stored them, by id."""

    def restore_jobs(self):
        """Put the failed job's files back at the sites."""
        for site in self.cluster.sites:
            folder = Path(site, "jobs", self.failed)
            shutil.rmtree(self.cluster.kits / folder)
            shutil.copytree(self.backups / folder, self.cluster.kits / folder)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with Cluster(directory, ("north", "south")) as cluster:
        cluster.configure("north", max_log_mib=1, policy={"code": "ask", "share_logs": True})
        admin = cluster.start().connect()
        swarm = {"use": "task:WithOutput", "name": "swarm", "num_rounds": 2, "result_clients": ["north"]}
        workflows = [swarm, {"use": "cross_site_eval"}]
        failed = admin.submit_job(write_job(directory / "failed", _CODE, workflows))
        cluster.daemons["north"].says("waits for approval")
        inline.ccwf("owner", cluster.kits / "north", "-c", f"approve_job {failed}")
        admin.wait_for_job(failed, PATIENCE)
        admin.download_job_result(failed, directory / "download").model()
        waiting = admin.submit_job(write_job(directory / "waiting"))
        cluster.daemons["north"].says("waits for approval")
        begin_journal(cluster.kits / "north/jobs" / failed)
        Account(cluster.kits / "north", None).write([])
        for name in ("hub", *cluster.sites):
            back_up(cluster.kits / name, directory / "backups" / name)
        with closing(Store(cluster.kits / "hub/jobs.db")) as store:
            jobs = {job.order.job: job for job in store.find()}
        yield Stored(cluster, admin, failed, waiting, directory / "backups", jobs)
