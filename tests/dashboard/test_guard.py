import socket

import psutil
import pytest
from click.testing import CliRunner

from ccwf.cli import main
from tests.dashboard.served import made_up_job, served


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    made_up_job((folder := tmp_path_factory.mktemp("runs")) / "a")
    with served(folder) as dashboard:
        yield dashboard


def test_it_listens_on_loopback_alone_and_its_pages_may_reach_nothing_else(dashboard):
    (process,) = [child for child in psutil.Process().children() if "dashboard" in child.cmdline()]
    assert [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"]
    status, headers, _ = dashboard.ask(dashboard.path)
    assert (status, headers["Referrer-Policy"], headers["Set-Cookie"]) == (200, "no-referrer", None)
    assert headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self'; connect-src 'self';")
    assert "run &lt;b&gt;0" in dashboard.live("overview")["now"]


@pytest.mark.parametrize("page", ["", "live/overview", "dashboard.js"])
def test_every_page_needs_the_token(dashboard, page):
    token = dashboard.path.strip("/")
    assert dashboard.ask(f"/{token}/{page}")[0] == 200
    for wrong in ("/", f"/{token[:-1]}/", f"/{token}x/", "/%C3%A9/"):
        assert dashboard.ask(wrong + page)[0] == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),  # as through an SSH tunnel
        ({"Host": "other.invalid"}, 403),
        ({"Host": "127.0.0.1.other.invalid"}, 403),
        ({"Origin": "http://other.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_must_be_the_dashboards_own(dashboard, headers, status):
    assert dashboard.ask(f"{dashboard.path}live/overview", **headers)[0] == status


def test_it_takes_only_get(dashboard):
    assert {dashboard.ask(dashboard.path, method)[0] for method in ("POST", "PUT", "DELETE", "OPTIONS")} == {405}


def test_a_job_that_is_not_there_is_named(dashboard):
    assert "has the job ff." in dashboard.live("job?id=ff")["problem"]
    assert "names no job" in dashboard.live("job")["problem"]


def test_a_missing_folder_and_a_port_in_use_are_refused(tmp_path):
    assert "is not a folder" in CliRunner().invoke(main, ["dashboard", str(tmp_path / "none")]).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert (
            f"cannot listen on port {port}"
            in CliRunner().invoke(main, ["dashboard", str(tmp_path), "--port", port]).stderr
        )
