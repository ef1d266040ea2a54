import pytest

from tests.deployment.cluster import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """north has a sandbox, and south has none. The data of each is within its kit."""
    with Cluster(tmp_path_factory.mktemp("cluster"), ("north", "south")) as cluster:
        for site in cluster.sites:
            (cluster.kits / site / "data").mkdir()
            (cluster.kits / site / "data" / "rows.txt").write_text("1 2 3")
            cluster.configure(site, data="data", sandbox=site == "north", policy={"code": "any", "share_logs": True})
        yield cluster.start()
