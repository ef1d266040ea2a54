import fcntl

import pytest

from tests.cli.inline import ccwf
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import write_job

CODE = """
import fcntl

def train(weights, ctx):
    if ctx.params["fail"] and ctx.site == "south":
        print("\\x1b[2Jprinted")
        raise ValueError("\\x1b[31m[bold]no data\\nFINISHED:COMPLETED")
    if ctx.round == 1 and ctx.params["gate"] != "none":
        with open(ctx.params["gate"]) as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
    return toy.train(weights, ctx)
"""


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The site west is provisioned, and never started."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        for site in ("north", "south"):
            cluster.configure(site, policy={"share_logs": True})
        yield cluster.start("hub", "north", "south")


@pytest.fixture(scope="session")
def admin(cluster):
    return cluster.connect("boss")


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """With the param `gate`, round 1 lasts for as long as that file is locked."""
    workflows = [{"use": "swarm", "num_rounds": 2, "key_metric": "rising"}]
    return write_job(tmp_path_factory.mktemp("job"), CODE, workflows, {"fail": False, "gate": "none"})


@pytest.fixture
def gate(tmp_path):
    """Closing it lets the job go on."""
    with (tmp_path / "gate").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


@pytest.fixture(scope="session")
def followed_to_completion(cluster, job):
    three_pieces = "size=700000"
    return ccwf("submit", job, "--kit", cluster.kits / "boss", "--set", three_pieces, "--follow")


@pytest.fixture(scope="session")
def followed_to_failure(cluster, job):
    return ccwf("submit", job, "--kit", cluster.kits / "boss", "--set", "fail=true", "--follow", code=1)


@pytest.fixture(scope="session")
def completed(followed_to_completion):
    return followed_to_completion.stdout.removesuffix("\n")


@pytest.fixture(scope="session")
def failed(followed_to_failure):
    return followed_to_failure.stdout.removesuffix("\n")


@pytest.fixture
def queued(admin, job):
    yield admin.submit_job(job, {"job.sites": ["north", "west"]})
    for meta in admin.list_jobs():
        if meta["status"] == "SUBMITTED":
            admin.abort_job(meta["job_id"])


@pytest.fixture
def withholding(cluster):
    for site in ("north", "south"):
        cluster.configure(site, policy={"download": [], "share_logs": False})
    yield
    for site in ("north", "south"):
        cluster.configure(site, policy={"share_logs": True})
