import tempfile
from pathlib import Path

import pytest

from tests.deployment.cluster import Cluster
from tests.support.links import reserved_port
from tests.websocket.certificates import TlsAuthority, without_proxies


@pytest.fixture(scope="module")
def temporary_folder():
    """The daemons' TMPDIR, which holds the sockets of their tunnels, and so has a short path."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, temporary_folder):
    """north has a sandbox, and south has none. Each has its data within its kit, and reaches the server by wss://."""
    with Cluster(tmp_path_factory.mktemp("cluster"), ("north", "south")) as cluster:
        authority = TlsAuthority(cluster.directory / "tls")
        certificate, key = authority.issue("localhost")
        port = cluster.enter_context(reserved_port())
        cluster.configure("hub", websocket=f"127.0.0.1:{port}", certificate=str(certificate), key=str(key))
        for site in cluster.sites:
            (cluster.kits / site / "data").mkdir()
            (cluster.kits / site / "data" / "rows.txt").write_text("1 2 3")
            cluster.configure(site, data="data", server=f"wss://localhost:{port}/ccwf", policy={"share_logs": True})
            (temporary_folder / site).mkdir()
            trust = {"SSL_CERT_FILE": str(authority.path), "TMPDIR": str(temporary_folder / site)}
            cluster.environments[site] = without_proxies() | trust
        cluster.configure("north", sandbox=True, read_only=[str(temporary_folder / "north")])
        yield cluster.start()
