"""Each way in which a WebSocket fails to open has words of its own."""

import asyncio

import pytest

from ccwf.errors import ConfigError, Error
from ccwf.kit.server_route import route_to
from ccwf.websocket import tunnel
from ccwf.wire.sockets import NOTHING_ANSWERS
from tests.support.links import reserved_port
from tests.websocket.certificates import TlsAuthority
from tests.websocket.ends import OUTSIDER, on_a_loop

NOWHERE = "wss://localhost:1/ccwf"  # only a stand-in for a proxy is told this, and dials nothing


@pytest.mark.parametrize(
    ("login", "answer", "reason"),
    [
        ("", "407 x", "the proxy wants a user and password (407 Proxy Authentication Required)"),
        ("u:SECRET@", "407 SECRET", "the proxy refuses the user and password in HTTPS_PROXY (407"),
        ("u:SECRET@", "407 x\r\nProxy-Authenticate: NTLM", "a kind of login other than Basic"),
        ("u:SECRET@", "403 SECRET", "the proxy forbids the connection (403 Forbidden)"),
        ("u:SECRET@", "503 x", "the proxy cannot reach it (503 Service Unavailable)"),
        ("u:SECRET@", "rubbish", "is no http:// proxy"),
        ("u:SECRET@", "200 OK", "the connection was closed before a WebSocket was open"),
    ],
)
@on_a_loop
async def test_a_proxys_answer_is_named(ends, monkeypatch, login, answer, reason):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{login}127.0.0.1:{await ends.answering(answer)}")
    failure = await ends.outcome(NOWHERE)
    assert failure.on_the_way == (answer != "503 x")  # an admin waits for a server that may be starting
    assert "SECRET" not in str(failure)
    assert reason in str(failure)


@on_a_loop
async def test_a_proxy_that_is_down_or_silent_is_named(ends, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{ends.enter_context(reserved_port())}")
    assert "the proxy cannot be reached (connection refused), so check HTTPS_PROXY" in str(await ends.outcome(NOWHERE))
    monkeypatch.setattr(tunnel, "OPEN_PATIENCE", 0.05)
    monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{await ends.serve(lambda reader, writer: reader.read())}")
    assert "no answer came in time, from the proxy" in str(await ends.outcome(NOWHERE))


@on_a_loop
async def test_a_proxy_that_closes_without_an_answer_is_named_without_a_traceback(ends, monkeypatch):
    port = await ends.serve(lambda reader, writer: reader.readuntil(b"\r\n\r\n"))
    monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{port}")
    assert "the proxy closed the connection" in str(await ends.outcome(NOWHERE))


@on_a_loop
async def test_https_for_a_plain_proxy_is_named(ends, monkeypatch):
    monkeypatch.setattr(tunnel, "OPEN_PATIENCE", 0.05)
    monkeypatch.setenv("HTTPS_PROXY", f"https://127.0.0.1:{await ends.serve(lambda reader, writer: reader.read())}")
    assert "try http:// for https:// in HTTPS_PROXY" in str(await ends.outcome(NOWHERE))


@on_a_loop
async def test_a_refused_login_is_not_repeated_at_each_attempt(ends, monkeypatch):
    monkeypatch.setattr(tunnel, "FIRST_LOGIN_PAUSE", 600)
    requests = []
    monkeypatch.setenv("HTTPS_PROXY", f"u:p@127.0.0.1:{await ends.answering('407 x', requests=requests)}")
    _, events = await ends.dial(NOWHERE)
    assert len({await events.get() for _ in range(4)}) == 1
    assert len(requests) == 1


@on_a_loop
async def test_a_refused_login_is_tried_again_after_its_pause(ends, monkeypatch):
    monkeypatch.setattr(tunnel, "FIRST_LOGIN_PAUSE", 0.01)
    requests = []
    monkeypatch.setenv("HTTPS_PROXY", f"u:p@127.0.0.1:{await ends.answering('407 x', requests=requests)}")
    _, events = await ends.dial(NOWHERE)
    while len(requests) < 2:
        await events.get()


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("404 x", "has nothing at that path (404 Not Found)"),
        ("502 x", "the reverse proxy there cannot reach ccwf (502 Bad Gateway)"),
        ("426 x", "the upgrade to a WebSocket was lost on the way"),
        ("403 x", "forbids the connection (403 Forbidden)"),
        ("302 x\r\nLocation: wss://localhost:1/", "redirects (302 Found), which is not followed"),
        ("200 OK", "answers 200 OK and opens no WebSocket"),
        ("101 x", "does not speak WebSocket"),
    ],
)
@on_a_loop
async def test_a_web_servers_answer_is_named(ends, answer, reason):
    port = await ends.answering(answer, ends.authority.issue("localhost"))
    failure = await ends.outcome(f"wss://localhost:{port}/ccwf")
    assert reason in str(failure)
    assert failure.on_the_way == (answer != "502 x")  # an admin waits for a server that may be starting


@pytest.mark.parametrize("through_proxy", [False, True])
@on_a_loop
async def test_a_bad_certificate_is_refused_and_named(ends, tmp_path, monkeypatch, through_proxy):
    if through_proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"u:p@127.0.0.1:{await ends.proxy('u:p')}")

    async def reason(tls):
        return str(await ends.outcome(f"wss://localhost:{await ends.gateway(tls)}"))

    assert "has expired" in await reason(ends.authority.issue("localhost", days=-1))
    assert "is for another name" in await reason(ends.authority.issue("other.example.org"))
    untrusted = TlsAuthority(tmp_path / "untrusted").issue("localhost")
    assert "its TLS certificate is" in await reason(untrusted)


@on_a_loop
async def test_the_systems_store_is_what_counts_without_a_file_of_authorities(ends, monkeypatch):
    url = await ends.url()
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "an authority that this machine does not trust" in str(await ends.outcome(url))


@on_a_loop
async def test_a_port_without_tls_and_a_closed_port_are_named(ends):
    async def speak_first(reader, writer):
        writer.write(b"\xff" + bytes(8) + b"\x7f")  # as ZeroMQ does
        await reader.read()

    assert "TLS failed" in str(await ends.outcome(f"wss://localhost:{await ends.serve(speak_first)}"))
    assert await ends.outcome(f"wss://127.0.0.1:{ends.enter_context(reserved_port())}") == NOTHING_ANSWERS


@on_a_loop
async def test_the_plain_port_for_a_reverse_proxy_is_named(ends):
    assert "check that the port serves https" in str(await ends.outcome(f"wss://localhost:{await ends.gateway(None)}"))


@on_a_loop
async def test_the_servers_own_refusal_comes_through(ends):
    _, events = await ends.dial(await ends.url(), OUTSIDER)
    failure = await events.get()
    assert failure.refused
    assert "not on its roster" in str(failure)


@pytest.mark.parametrize(("content", "problem"), [(None, "No such file"), ("text", "no certificate in PEM format")])
def test_an_unreadable_file_of_authorities_is_named(monkeypatch, tmp_path, content, problem):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with pytest.raises(ConfigError, match=f"ca.pem, which SSL_CERT_FILE names: .*{problem}"):
        route_to(NOWHERE)


def test_a_temporary_folder_that_cannot_hold_the_socket_is_named(monkeypatch, tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))

    async def open_route():
        async with route_to(NOWHERE).open():
            pass

    with pytest.raises(Error, match="Set TMPDIR"):
        asyncio.run(open_route())
    assert list(folder.iterdir()) == []
