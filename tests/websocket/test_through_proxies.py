"""Sites whose only way out is a real tinyproxy with a password, and a server behind the manual's nginx on port 443."""

import re
import subprocess
import sys

import pytest

import ccwf
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, Fifo, files_in, write_job
from tests.websocket.hospitals import BEHIND_PROXY, HUB, PASSWORD, PROXY, URL, Hospitals, what_is_missing

pytestmark = [pytest.mark.skipif(bool(what_is_missing()), reason=what_is_missing() or ""), pytest.mark.timeout(300)]

ROUNDS = 4
CODE = """
def train(weights, ctx):
    print("environment:", dict(os.environ))
    if ctx.site == "north" and ctx.params["reached"]:
        with open(ctx.params["reached"], "wb") as reached:
            reached.write(b".")
        with open(ctx.params["go"], "rb", buffering=0) as go:
            go.read(1)
    return toy.train(weights, ctx)
"""


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    with Hospitals(tmp_path_factory.mktemp("hospitals")) as hospitals:
        try:
            hospitals.start_server()
            hospitals.start_nginx()
            hospitals.start_proxy()
            for daemon in [hospitals.start_site(site) for site in (*BEHIND_PROXY, "west")]:
                daemon.says("is connected")
            yield hospitals
        finally:
            print(hospitals.output())
        assert "Traceback" not in hospitals.output()
        assert PASSWORD not in hospitals.output()


def test_a_site_has_no_way_to_the_server_but_the_proxy(hospitals):
    dropped_before = hospitals.packets_dropped()
    code = f"import socket; socket.create_connection(({HUB!r}, 443), 0.5)"
    attempt = subprocess.run(["ip", *hospitals.inside("north"), sys.executable, "-S", "-c", code], capture_output=True)
    assert b"timed out" in attempt.stderr
    assert hospitals.packets_dropped() > dropped_before
    assert f"at {URL} through the proxy {PROXY}" in "".join(hospitals.running["north"].lines)


def test_a_job_outlives_a_restart_of_the_proxy_of_nginx_and_of_the_server(hospitals, tmp_path):
    restarts = {"proxy": hospitals.start_proxy, "nginx": hospitals.start_nginx, "hub": hospitals.start_server}
    reasons = {
        "proxy": "the proxy cannot be reached (connection refused)",
        "nginx": "the proxy cannot reach it",
        "hub": "the reverse proxy there cannot reach ccwf (502 Bad Gateway)",
    }
    dropped_before = hospitals.packets_dropped()
    with Fifo(tmp_path / "reached") as reached, Fifo(tmp_path / "go") as go:
        params = {"size": toy.BIG, "reached": reached.path, "go": go.path}
        folder = write_job(tmp_path, CODE, [{"use": "swarm", "num_rounds": ROUNDS}], params, sites=3)
        submitted = hospitals.as_admin("submit", folder, "--kit", hospitals.kits / "boss")
        job = re.search(r"[0-9a-f-]{36}", submitted.out)[0]
        for name, start in restarts.items():
            reached.wait()
            hospitals.stop(name)
            go.notify()  # so north's update is on its way while the route is down
            hospitals.running["north"].says(reasons[name])
            start()
            hospitals.running["north"].says("is connected")
        for _ in range(2 * ROUNDS):  # after the server's restart, rounds may be trained again
            go.notify()
        hospitals.console(f"watch_job {job}")
    hospitals.console(f"download_job {job} {tmp_path / 'out'}")

    result = ccwf.JobResult.load(tmp_path / "out")
    assert result.status == COMPLETED
    undisturbed = ccwf.simulate(
        folder, workspace=tmp_path / "run", sites=[*BEHIND_PROXY, "west"], backend="pool", overrides={"reached": ""}
    )
    assert toy.fingerprint(result.model("last")) == toy.fingerprint(undisturbed.model("last"))

    stored = b"".join(files_in(hospitals.kits).values())
    assert f"'HTTPS_PROXY': 'http://{PROXY}'".encode() in stored
    assert PASSWORD.encode() not in stored
    assert hospitals.packets_dropped() == dropped_before  # nobody has tried west's direct lane


@pytest.mark.parametrize(
    ("password", "url", "reason"),
    [
        ("n0t-the-one", URL, "the proxy refuses the user and password in HTTPS_PROXY"),
        (PASSWORD, "wss://hub.example.org:8443/ccwf", "the proxy forbids the connection (403 Forbidden)"),
        (PASSWORD, "wss://hub.example.org/elsewhere", "has nothing at that path (404 Not Found)"),
    ],
    ids=["password", "port", "path"],
)
def test_an_admin_is_told_what_is_in_the_way(hospitals, password, url, reason):
    hospitals.configure("boss", server=url)
    try:
        refused = hospitals.console("check_status", password=password, code=1)
    finally:
        hospitals.configure("boss", server=URL)
    assert reason in refused.out + refused.err
    assert password not in refused.out + refused.err


def test_an_nginx_that_drops_the_upgrade_is_named_once(hospitals):
    north = hospitals.running["north"]
    hospitals.stop("nginx")
    hospitals.start_nginx(lambda block: re.sub(r"proxy_(http_version|set_header) .*", "", block))
    north.says("the upgrade to a WebSocket was lost on the way")
    assert "was lost on the way" in hospitals.console("check_status", code=1).out
    hospitals.stop("nginx")
    hospitals.start_nginx()
    north.says("is connected")
    assert sum("was lost on the way" in line for line in north.lines) == 1
