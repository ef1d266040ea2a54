"""From a host's name to the one of its addresses that answers.

ZeroMQ cannot be given the name. It tries only one address, reports no failure to find any, and stops all its other
connections while it waits for the name server.
"""

import asyncio
import ipaddress
import socket
import threading
from concurrent.futures import Future

from .tcp import host_and_port, joined, numeric_host

CONNECT_PATIENCE = 7.0  # seconds
MAX_ADDRESSES = 16  # of one name, that are tried


def is_numeric(address: str) -> bool:
    """Whether the host of a host:port is an IP address."""
    try:
        ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
    except ValueError:
        return False
    return True


async def look_up(address: str) -> list[str]:
    """Return the numeric forms of a host:port. Raises socket.gaierror, or ValueError if it is no host:port.

    It has a thread of its own. In the loop's pool, a silent name server would hold up other work, and the exit.
    """
    host, port = host_and_port(address)
    found: Future[list[str]] = Future()

    def ask() -> None:
        if not found.set_running_or_notify_cancel():
            return
        try:
            entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            found.set_result(list(dict.fromkeys(joined(numeric_host(entry[4]), port) for entry in entries)))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=ask, name="ccwf look-up", daemon=True).start()
    return await asyncio.wrap_future(found)


async def first_to_answer(addresses: list[str]) -> str | None:
    """Return the numeric address that first takes a connection, or None if all refuse. Raises TimeoutError.

    All are tried at once, since a firewall may drop one family's packets without a word. A lone one is not tried.
    """
    if len(addresses) == 1:
        return addresses[0]
    trials = [asyncio.create_task(_if_it_answers(address)) for address in addresses[:MAX_ADDRESSES]]
    try:
        async with asyncio.timeout(CONNECT_PATIENCE):
            waiting = set(trials)
            while waiting:
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for trial in trials:  # in the system's order of preference
                    if trial in done and trial.result():
                        return trial.result()
        return None
    finally:
        for trial in trials:
            trial.cancel()


async def _if_it_answers(address: str) -> str | None:
    try:
        transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, *host_and_port(address))
    except OSError:
        return None
    transport.abort()
    return address
