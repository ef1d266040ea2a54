"""Dialling and listening by name. The names are known only to a stand-in for the resolver, and lead to loopback."""

import asyncio
import socket
import threading
from contextlib import ExitStack, closing

import pytest

from ccwf.wire import sockets
from ccwf.wire.tcp import host_and_port, listen
from tests.wire.test_sockets import ADA, with_rig

HOSTS = {"six.test": ["::1"], "both.test": ["::1", "127.0.0.1"]}


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


pytestmark = pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    """It answers for slow.test, as for six.test, once the event is set."""
    real = socket.getaddrinfo
    answers = threading.Event()

    def getaddrinfo(host, *arguments, **options):
        if host in ("::1", "127.0.0.1"):
            return real(host, *arguments, **options)
        if host == "slow.test":
            answers.wait()
            host = "six.test"
        if host not in HOSTS:
            raise socket.gaierror(socket.EAI_AGAIN if host == "unanswered.test" else socket.EAI_NONAME, "no")
        return [entry for address in HOSTS[host] for entry in real(address, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield answers
    answers.set()


def named(rig, name):
    return f"{name}:{host_and_port(rig.listener.address)[1]}"


@pytest.mark.parametrize(("name", "bind"), [("six.test", "[::1]"), ("both.test", "[::1]"), ("both.test", "127.0.0.1")])
@pytest.mark.parametrize("by_token", [False, True], ids=["to the server", "a direct lane"])
def test_a_name_connects_at_the_first_attempt_whichever_of_its_addresses_answers(name, bind, by_token):
    @with_rig
    async def dial(rig):
        rig.listen(f"{bind}:*", **({"keys": None, "admit": {b"token": "ada"}.get} if by_token else {}))
        dialler, events = rig.dial(b"token" if by_token else ADA, named(rig, name))
        assert await events.get() is None
        dialler.send([b"hello"])
        assert await rig.heard.get() == ("ada", b"hello")

    dial()


@with_rig
async def test_an_address_that_drops_packets_does_not_hide_one_that_answers(rig):
    port = host_and_port(rig.listener.address)[1]
    with ExitStack() as stack:
        stack.enter_context(socket.create_server(("::1", port), family=socket.AF_INET6, backlog=0))
        for _ in range(4):  # once its queue is full, the kernel leaves further attempts unanswered
            filler = stack.enter_context(socket.socket(socket.AF_INET6))
            filler.setblocking(False)
            filler.connect_ex(("::1", port))
        assert await rig.dial(ADA, named(rig, "both.test"))[1].get() is None


@with_rig
async def test_each_way_in_which_a_name_fails_has_its_own_reason(rig):
    assert "its name is not found" in await rig.dial(ADA, "typo.test:8002")[1].get()
    assert not rig.last_failure.refused  # it may be there later
    assert "no name server answers" in await rig.dial(ADA, "unanswered.test:8002")[1].get()
    assert "not a host:port" in await rig.dial(b"token", "six.test:port")[1].get()
    rig.listener.close()
    assert "nothing answers there" in await rig.dial(ADA, named(rig, "both.test"))[1].get()


def test_a_slow_name_server_is_named_and_its_answer_is_still_taken(resolver, monkeypatch):
    monkeypatch.setattr(sockets, "SLOW_LOOKUP", 0)

    @with_rig
    async def dial(rig):
        rig.listen("[::1]:*")
        _, events = rig.dial(ADA, named(rig, "slow.test"))
        assert "no name server answers" in await events.get()
        resolver.set()
        assert await events.get() is None

    dial()


@with_rig
async def test_a_silent_name_server_does_not_hold_up_the_end_of_the_loop(rig):
    rig.dial(ADA, "slow.test:8002")
    while not any(thread.name == "ccwf look-up" for thread in threading.enumerate()):
        await asyncio.sleep(0)


@with_rig
async def test_a_name_to_listen_on_may_be_of_either_family(rig):
    for name, host in (("six.test", "::1"), ("both.test", "127.0.0.1")):
        rig.listen(f"{name}:0")
        assert host_and_port(rig.listener.address)[0] == host
        with closing(listen(f"{name}:0")) as port:
            assert port.getsockname()[0] == host


@pytest.fixture
def rig():
    """`with_rig` makes the real one, inside the loop."""
