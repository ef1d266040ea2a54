"""Passing a starting model's sealed pieces from its holder to the sites of the job that starts from it."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

from ...codec import decode
from ...errors import NotAuthorized, Unreachable
from ...protocol import requests as r
from ...protocol.order import Order

PIECES_AT_ONCE = 16  # from one holder, whose connection takes only so many requests, however many sites ask


class StartRelay:
    """The server's part in `OpenStart` and `ReadStart`. The holder decides; this only keeps outsiders from asking it.

    It needs no record of the job that made the model, which may have been deleted.
    """

    def __init__(
        self, open_order: Callable[[str], Order | None], pass_on: Callable[[str, r.ToSite], Awaitable[Any]]
    ) -> None:
        self._open_order = open_order
        self._pass_on = pass_on
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(PIECES_AT_ONCE))

    async def pass_on(self, site: str, request: r.OpenStart | r.ReadStart) -> r.SealedPiece:
        """The holder's answer to a request of `site`."""
        order = self._open_order(decode(request.order.statement, Order).job)
        if order is None:  # it has ended, which the site will hear, or this server has yet to take it up
            raise Unreachable("that job is not open at the server.")
        if site not in order.sites or order.start_from is None or request.site not in order.start_from.holders:
            raise NotAuthorized("that job does not start from a model of that site's, or does not run at this site")
        async with self._turns[request.site]:
            piece: r.SealedPiece = await self._pass_on(request.site, request)
        return piece
