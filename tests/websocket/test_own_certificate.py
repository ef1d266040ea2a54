"""Real daemons on loopback, with a server that ends TLS itself. This needs neither root nor another program."""

import subprocess
import sys

import pytest

import ccwf
from ccwf.kit.kit import open_kit
from ccwf.kit.server_route import try_route
from tests.deployment.cluster import Cluster
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job
from tests.support.links import reserved_port


def test_sites_and_an_admin_on_both_kinds_of_address_run_a_job(tmp_path, authority, monkeypatch):
    with Cluster(tmp_path, sites=("north", "south")) as cluster:
        port = cluster.enter_context(reserved_port())
        url = f"wss://localhost:{port}/ccwf"
        authority.issue("localhost")
        files = {"certificate": "../../tls/fullchain.pem", "key": "../../tls/privkey.pem"}
        cluster.configure("hub", websocket=f"127.0.0.1:{port}", **files)
        cluster.configure("north", server=url)
        cluster.configure("boss", server=url)
        cluster.start()

        kit = open_kit(cluster.kits / "north", "site")
        assert try_route(kit, url) == url
        assert try_route(kit, kit.server) == kit.server
        with pytest.raises(ccwf.Unreachable, match="is for another name"):
            try_route(kit, url.replace("localhost", "127.0.0.1"))

        admin = cluster.connect()
        job = admin.submit_job(write_job(tmp_path, workflows=[{"use": "swarm"}], params={"size": toy.BIG}))
        assert admin.wait_for_job(job, timeout=PATIENCE).status == COMPLETED
        assert admin.download_job_result(job, tmp_path / "out").model("last")["w"].size == toy.BIG
        assert "".join(cluster.daemons["north"].lines).count("is connected") == 1  # the trials have not displaced it

        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(ccwf.Unreachable, match="does not trust"):
            ccwf.connect(cluster.kits / "boss", timeout=None)  # which would otherwise wait for ever
        assert cluster.stop("hub", "north") == [0, 0]


def test_nobody_else_imports_the_libraries():
    code = "import sys, ccwf.cli.serve, ccwf.admin.api, ccwf.process.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"websockets", "python_socks", "ccwf.websocket"}.isdisjoint(loaded)
