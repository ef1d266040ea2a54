"""The connection between a daemon and its job process: messages with their length in front."""

import asyncio
from typing import Any

from msgspec import Struct

from ..codec import decode, encode
from ..errors import ProtocolError
from ..protocol.pieces import MAX_RECORD
from ..protocol.policy import SiteRules
from ..tables.settings import TableSettings
from ..trust.credentials import Credential

MAX_MESSAGE = 2 * MAX_RECORD  # the largest are a commit, and its event with the ledger


class SiteSetup(Struct, frozen=True, kw_only=True):
    """What a job process is told of the site, or the server, that it runs at: addresses, data and rules."""

    server: str
    server_key: bytes
    rules: SiteRules = SiteRules()
    data: str | None = None
    table: TableSettings | None = None
    listen: str | None = None
    advertise: str | None = None
    deployed: bool = False
    """False in a simulation."""


class Setup(Struct, frozen=True, kw_only=True):
    """The first message to a job process. The pipe keeps its secrets out of the environment and off the disk."""

    credential: Credential
    site: SiteSetup
    directory: str
    name: str
    bundle: str
    overrides: dict[str, str]
    sites: tuple[str, ...]
    attempt: int = 0


def frame(message: Struct) -> bytes:
    data = encode(message)
    return len(data).to_bytes(4) + data


async def read_message(reader: asyncio.StreamReader, kind: Any) -> Any:
    """Raises EOFError when the other end is gone."""
    try:
        length = int.from_bytes(await reader.readexactly(4))
        if length > MAX_MESSAGE:
            raise ProtocolError(f"a message of {length:,} bytes is over the limit of {MAX_MESSAGE >> 20} MiB")
        return decode(await reader.readexactly(length), kind)
    except ConnectionError:
        raise EOFError from None
