"""Which proxy the environment names, and that its password works and stays hidden."""

import logging
import os
import shutil
import subprocess
from urllib.parse import quote

import pytest

from ccwf.errors import ConfigError
from ccwf.websocket.proxy import proxy_for, remove_proxy_logins
from tests.end_to_end.harness import started
from tests.support.links import reserved_port
from tests.websocket.ends import on_a_loop

URL = "wss://hub.example.org/ccwf"
USER = "CLINIC\\svc"
PASSWORD = "p@ss:w/rd#?[ü] 1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"HTTP_PROXY": "http://p:1"}, None),
        ({"HTTPS_PROXY": ""}, None),
        ({"HTTPS_PROXY": "p:3128"}, "http://p:3128"),
        ({"HTTPS_PROXY": "HTTP://[fd00::1]:8/"}, "http://[fd00::1]:8"),
        ({"HTTPS_PROXY": "http://upper:1", "https_proxy": "http://lower:1"}, "http://lower:1"),
        ({"ALL_PROXY": "socks5h://p"}, "socks5h://p:1080"),
        ({"ALL_PROXY": "socks5h://p", "HTTPS_PROXY": "http://q"}, "http://q:80"),
        ({"HTTPS_PROXY": "p:1", "NO_PROXY": "localhost, .example.org"}, None),
        ({"HTTPS_PROXY": "p:1", "NO_PROXY": "hub.example.org:443"}, None),
        ({"HTTPS_PROXY": "p:1", "NO_PROXY": "localhost,*.example.org"}, None),
        ({"HTTPS_PROXY": "p:1", "no_proxy": "*"}, None),
        ({"HTTPS_PROXY": "p:1", "NO_PROXY": "ample.org"}, "http://p:1"),
    ],
)
def test_the_environment_chooses_the_proxy(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = proxy_for(URL)
    assert (proxy and proxy.url) == expected


@pytest.mark.parametrize(
    "value",
    [
        "ftp://u:SECRET@p:1",
        "http://u:SECRET",
        "http://u:SECRET@p:99999",
        "http://u:SECRET@p:1/proxy.pac",
        "http://u:SECRET%ff@p:1",
        "http://u%3Av:SECRET@p:1",
        "http://u:SECRET@",
        "http://u:SECRET@[10.0.0.5]:1",
        "socks5h://u:SECRETü@p",
    ],
)
def test_a_malformed_proxy_is_refused_without_being_quoted(monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(ConfigError, match="HTTPS_PROXY") as raised:
        proxy_for(URL)
    assert "SECRET" not in str(raised.value)


def test_logins_are_removed_from_every_proxy_variable(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{USER}:{PASSWORD}@p:3128")
    monkeypatch.setenv("ftp_proxy", f"u:{PASSWORD}@p:21")
    monkeypatch.setenv("CONTACT", "it@example.org")
    assert "p%40ss" not in repr(proxy_for(URL))
    remove_proxy_logins()
    left = [os.environ[name] for name in ("HTTPS_PROXY", "ftp_proxy", "CONTACT")]
    assert left == ["http://p:3128", "p:21", "it@example.org"]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("written", [PASSWORD, quote(PASSWORD, safe="")], ids=["as it is", "encoded"])
@on_a_loop
async def test_a_password_with_special_characters_passes_an_http_proxy(ends, monkeypatch, caplog, scheme, written):
    caplog.set_level(logging.DEBUG)
    port = await ends.proxy(f"{USER}:{PASSWORD}", ends.authority.issue("localhost") if scheme == "https" else None)
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{USER}:{written}@localhost:{port}")
    dialler, events = await ends.dial(await ends.url())
    assert await events.get() is None
    dialler.send([message := os.urandom(2**20)])
    assert await events.get() == message
    assert [record for record in caplog.records if "websocket" in record.name] == []


@pytest.mark.skipif(not shutil.which("microsocks"), reason="microsocks is not installed")
@on_a_loop
async def test_a_real_socks_proxy_is_passed_and_its_refusals_are_named(ends, monkeypatch):
    url = await ends.url()
    password = PASSWORD.replace("ü", "")
    port = ends.enter_context(reserved_port())
    closed_port = ends.enter_context(reserved_port())

    async def outcome(login, url=url):
        monkeypatch.setenv("HTTPS_PROXY", f"socks5h://{login}127.0.0.1:{port}")
        return await ends.outcome(url)

    assert "the proxy cannot be reached (connection refused)" in str(await outcome(""))
    options = ("-i", "127.0.0.1", "-p", port, "-u", USER, "-P", password)
    ends.enter_context(started(*options, program="microsocks", stderr=subprocess.DEVNULL))
    _, events = await ends.dial(url)
    failure = await events.get()
    while "cannot be reached" in str(failure):  # until it listens
        failure = await events.get()
    assert "the proxy wants a user and password (SOCKS)" in str(failure)
    assert "the proxy refuses the user and password in HTTPS_PROXY" in str(await outcome(f"{USER}:wrong@"))
    login = f"{USER}:{password}@"
    assert "the proxy cannot reach it (SOCKS" in str(await outcome(login, f"wss://localhost:{closed_port}"))
    assert await outcome(login) is None
