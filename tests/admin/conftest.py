import pytest

from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import write_job

CODE = """
def train(weights, ctx):
    if ctx.params["fail"] and ctx.site == "south":
        print("\\x1b[2Jprinted")
        raise ValueError("\\x1b[31m[bold]no data\\nFINISHED:COMPLETED")
    if ctx.round == 1 and ctx.params["gate"] != "none":
        while not Path(ctx.params["gate"]).exists():
            time.sleep(0.02)
    return toy.train(weights, ctx)
"""


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The site west is provisioned, and never started."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start("hub", "north", "south")


@pytest.fixture(scope="session")
def admin(cluster):
    return cluster.connect("boss")


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """With the param `gate`, round 1 lasts until that file exists."""
    workflows = [{"use": "swarm", "num_rounds": 2, "key_metric": "rising"}]
    return write_job(tmp_path_factory.mktemp("job"), CODE, workflows, {"fail": False, "gate": "none"})


@pytest.fixture(scope="session")
def completed(admin, job):
    result = admin.wait_for_job(admin.submit_job(job, {"size": 700_000}))  # a model of three pieces
    assert result.error is None
    return result.job_id


@pytest.fixture(scope="session")
def failed(admin, job):
    return admin.wait_for_job(admin.submit_job(job, {"fail": True})).job_id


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
        cluster.configure(site, policy={})
