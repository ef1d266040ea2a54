"""The server's WebSocket port: its limits on strangers, and its certificate."""

import asyncio
from contextlib import suppress

import pytest
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from ccwf.errors import ConfigError, Error
from ccwf.websocket import gateway, strangers
from ccwf.websocket.certificate import ServerCertificate
from tests.websocket.certificates import TlsAuthority
from tests.websocket.ends import MEMBER, OUTSIDER, on_a_loop


async def idle_stranger(ends, port):
    """A connection that has not even begun TLS."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    ends.callback(writer.close)
    return reader


async def assert_closed(reader):
    with suppress(ConnectionResetError):
        assert await reader.read() == b""


@pytest.mark.parametrize(("keys", "is_member"), [(MEMBER, True), (OUTSIDER, False)])
@on_a_loop
async def test_only_an_admitted_key_is_freed_from_the_limits(ends, monkeypatch, keys, is_member):
    totals = {}
    count_sent = gateway._GatewayConnection.count_sent

    def count(connection, size):
        totals[connection] = totals.get(connection, 0) + size
        count_sent(connection, size)

    monkeypatch.setattr(gateway._GatewayConnection, "count_sent", count)
    _, events = await ends.dial(await ends.url(), keys)
    assert (await events.get() is None) == is_member
    assert (max(totals.values()) > gateway.MOST_SENT_TO_STRANGER) == is_member


@on_a_loop
async def test_a_stranger_is_expelled_in_time_and_a_member_stays(ends, monkeypatch):
    monkeypatch.setattr(strangers, "MAX_SECONDS", 1.0)
    monkeypatch.setattr(gateway, "MAX_SECONDS", 600)  # so that it is not the library that does it
    port = await ends.gateway(ends.authority.issue("localhost"))
    dialler, events = await ends.dial(f"wss://localhost:{port}")
    while await events.get() is not None:
        pass
    await assert_closed(await idle_stranger(ends, port))
    dialler.send([b"still here"])
    assert await events.get() == b"still here"


@on_a_loop
async def test_idle_strangers_give_way_to_a_member(ends, monkeypatch):
    monkeypatch.setattr(strangers, "MAX_STRANGERS", 2)
    monkeypatch.setattr(strangers, "MIN_SECONDS", 600)
    monkeypatch.setattr(strangers, "MAX_SECONDS", 600)
    monkeypatch.setattr(gateway, "MAX_SECONDS", 600)
    port = await ends.gateway(ends.authority.issue("localhost"))
    oldest, second, one_too_many = [await idle_stranger(ends, port) for _ in range(3)]
    await assert_closed(one_too_many)
    assert not oldest.at_eof()

    monkeypatch.setattr(strangers, "MIN_SECONDS", 0)
    assert await ends.outcome(f"wss://localhost:{port}") is None
    await assert_closed(oldest)
    assert not second.at_eof()


@on_a_loop
async def test_a_stranger_may_send_only_so_much(ends, monkeypatch):
    monkeypatch.setattr(strangers, "MAX_SECONDS", 600)
    passed_on = asyncio.Queue()

    async def take_all(reader, writer):
        passed_on.put_nowait(await reader.read())

    port = await ends.gateway(None, to=await ends.serve(take_all))
    async with connect(f"ws://127.0.0.1:{port}/any/path", proxy=None) as websocket:
        with suppress(ConnectionClosed):
            for _ in range(64):
                await websocket.send(bytes(1024))
        assert len(await passed_on.get()) <= strangers.MAX_BYTES


@on_a_loop
async def test_a_renewed_certificate_is_taken_up_and_a_damaged_one_is_not(ends):
    url = f"wss://localhost:{await ends.gateway(ends.authority.issue('localhost', days=-1))}"
    assert "has expired" in str(await ends.outcome(url))
    certificate, _ = ends.authority.issue("localhost")
    assert await ends.outcome(url) is None
    certificate.write_text("half of a")
    assert await ends.outcome(url) is None


def test_an_unfit_certificate_or_key_is_named(authority, tmp_path):
    certificate, key = authority.issue("localhost")
    other = TlsAuthority(tmp_path / "other")
    with pytest.raises(ConfigError, match=r"cannot read .*missing\.pem: No such file"):
        ServerCertificate(certificate, tmp_path / "missing.pem")
    with pytest.raises(ConfigError, match="both in PEM format"):
        ServerCertificate(key, certificate)
    with pytest.raises(ConfigError, match="is not the key of the certificate"):
        ServerCertificate(certificate, other.issue("localhost")[1])
    with pytest.raises(ConfigError, match="has a passphrase"):
        ServerCertificate(*other.issue("localhost", key_encryption=BestAvailableEncryption(b"secret")))


@on_a_loop
async def test_a_port_that_is_taken_is_named(ends):
    address = f"127.0.0.1:{await ends.gateway(None)}"
    with pytest.raises(Error, match=f"cannot listen for WebSockets on {address}: Address already in use"):
        await ends.enter_async_context(gateway.open_gateway(address, "127.0.0.1:1", None))
