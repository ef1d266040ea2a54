"""The server's one port: who is admitted, who is connected, and where each message goes."""

import math
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from typing import Any, Protocol

from ..codec import decode_message, encode
from ..errors import NotAuthorized, ProtocolError, Unreachable
from ..job_store.store import Store
from ..kit.roster import Member, Roster
from ..protocol.messages import CONTROL, Down, Envelope, Up
from ..protocol.requests import CALLS, RETURNS, STOPPABLE, TRIAL, FromAdmin, FromSite, Present, ToSite
from ..trust.certificates import CurveKeys, day
from ..trust.credentials import SERVER
from ..wire.bulk_dialler import BULK
from ..wire.releases import RELEASE, PeerRelease
from ..wire.rpc import Rpc
from ..wire.sockets import Frames, Listener
from ..wire.tcp import LOOPBACK, host_and_port
from .port.acceptor import Acceptor
from .port.plain_bulk import PlainBulk
from .presence import SILENCE, Presence
from .refusal_audit import RefusalAudit
from .relay import Relay


class Handlers(Protocol):
    """The server's answers to one kind of member, sites or admins."""

    def serve(self, member: Member, request: Any) -> Awaitable[Any]: ...


class ControlHandlers(Handlers, Protocol):
    """The answers to sites, which have a control channel besides their requests."""

    def on_connected(self, site: str) -> None: ...

    def on_envelope(self, site: str, envelope: Envelope[Up]) -> None: ...


class Connections:
    """The connections of all sites, admins and job processes to the server.

    The sender of a message is the owner of the key that CURVE has proven, and never anything in the message. `user`
    is that key in hex, as ZeroMQ names it.
    """

    _site_handlers: ControlHandlers
    _admin_handlers: Handlers

    def __init__(self, bind: str, keys: CurveKeys, roster: Roster, store: Store, *, all_local: bool = False) -> None:
        """`all_local` says that all sites are on this machine. Their messages then go straight to the listener."""
        self.roster = roster
        self._store = store
        self.present: dict[str, Present] = {}
        """What each site's daemon said of itself when it last connected."""
        self.other_releases: dict[str, PeerRelease] = {}
        """The release of each site that was turned away for it, and has not connected since."""
        self._calls: dict[tuple[str, str], Rpc] = {}  # by user and channel
        self.refusals = RefusalAudit(store)
        self.presence = Presence(store, self.refusals, self._silence, self._is_open)
        self.origins: dict[str, str] = {}
        """The peer's address for each connection that is passed on to the listener, by the address that it sees."""
        with ExitStack() as stack:
            self._listener = Listener(
                LOOPBACK,
                keys,
                self._admit,
                self._on_message,
                self._on_hello,
                self._on_gone,
                self._on_other_release,
                on_daemon=self._on_daemon,
                on_ping=self._on_ping,
                is_behind_port=True,
            )
            stack.callback(self._listener.close)
            plain = PlainBulk(lambda user, frames: self._on_message(user, BULK, frames), self._on_tampering)
            stack.callback(plain.close)
            acceptor = Acceptor(bind, self._listener.address, plain, self.origins)
            self.address = stack.enter_context(closing(acceptor)).address
            self.relay = Relay(self._listener, plain, self._is_welcome, store)
            self._sockets = stack.pop_all()
        self.curve_address = self._listener.address
        """The listener behind the port, which this machine can dial for CURVE connections."""
        # A machine without IPv6 addresses can bind [::], and has no [::1].
        loopback = "127.0.0.1:" if socket.has_dualstack_ipv6() else "[::1]:"
        port_from_here = self.address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", loopback)
        self.local_address = self.curve_address if all_local else port_from_here
        """The host:port that job processes on this machine dial."""
        self._plain_port = host_and_port(self.address)[1] if all_local else None

    def deliver_to(self, sites: ControlHandlers, admins: Handlers) -> None:
        """Name the handlers, before the event loop runs again. They need this object, so they are made after it."""
        self._site_handlers = sites
        self._admin_handlers = admins

    def close(self) -> None:
        self.presence.close()
        for calls in self._calls.values():
            calls.close()
        self._sockets.close()

    def state(self, site: str) -> str:
        """The site's state in the words that an admin sees."""
        member = self.roster.members().get(site)
        if member is None:
            return "not in the project"
        if barred := self._barred(member):
            self.presence.note_lost(site, f"it is {barred}")
            return barred
        if site in self.present and self._listener.reaches(member.curve.hex(), CONTROL, SILENCE):
            return "connected"
        self.presence.note_lost(site)  # its watch may not be due yet, and whoever asks must hear of its return
        if release := self.other_releases.get(site):
            return "needs an upgrade" if release < RELEASE else "needs a newer server"
        return "not connected"

    def version(self, site: str) -> str | None:
        """The version of ccwf that the site had when it last dialled."""
        if release := self.other_releases.get(site):
            return str(release)
        return self.present[site].version if site in self.present else None

    def capacity(self, site: str) -> int | str:
        """The `max_jobs` of a connected site, or else its state."""
        state = self.state(site)
        return self.present[site].max_jobs if state == "connected" else state

    def transmit(self, site: str, envelope: Envelope[Down]) -> None:
        if (member := self.roster.members().get(site)) and not self._barred(member):
            self._listener.send(member.curve.hex(), CONTROL, [encode(envelope)])

    async def ask(self, site: str, request: ToSite) -> Any:
        state = self.state(site)
        calls = self._calls.get((self.roster.members()[site].curve.hex(), CALLS)) if state == "connected" else None
        if calls is None:
            raise Unreachable(f"the site {site} is {'not connected' if state == 'connected' else state}.")
        return await calls.ask(request, RETURNS.get(type(request)))

    def expel(self, site: str) -> None:
        """Drop the channels of a site's daemon."""
        self.presence.note_lost(site, "it is disabled")
        self._listener.forget(self.roster.members()[site].curve.hex())

    def _silence(self, site: str) -> float:
        member = self.roster.members().get(site)
        return math.inf if member is None else self._listener.silence(member.curve.hex(), CONTROL)

    def _is_open(self, site: str) -> bool:
        """Whether either connection of the site's daemon still stands, however silent it is."""
        member = self.roster.members().get(site)
        return member is not None and any(
            self._listener.reaches(member.curve.hex(), channel, math.inf) for channel in (CONTROL, CALLS)
        )

    def _barred(self, member: Member) -> str | None:
        """Why a member that is on the roster is shut out all the same, if it is."""
        if member.name in self._store.disabled:
            return "disabled"
        return "expired" if member.expires < time.time() else None

    def _is_welcome(self, site: str) -> bool:
        member = self.roster.members().get(site)
        return site == SERVER or (member is not None and not self._barred(member))

    def _admit(self, key: bytes) -> str | None:
        """The user that a connecting key belongs to, or None to refuse the connection."""
        member = self.roster.by_key(key)
        if member is None and not self.relay.knows(key.hex()):
            reason = "it is neither on the roster nor of a running job"
            self.refusals.add(f"the unknown key {key.hex()[:16]}", "connect", "", reason, stranger=True)
            return None
        return key.hex()

    def _member(self, user: str) -> Member:
        """The user's entry on the roster. It is looked up for every message, since the roster can change meanwhile."""
        member = self.roster.by_key(bytes.fromhex(user))
        if member is None:
            raise NotAuthorized("this kit is not on the server's roster")
        if barred := self._barred(member):
            why = {
                "disabled": "an admin has disabled this site",
                "expired": f"its certificate expired on {day(member.expires)}",
            }
            self.refusals.add(member.name, "connect", "", why[barred])
            raise NotAuthorized(why[barred])
        return member

    def _on_hello(self, user: str, channel: str) -> Callable[[], None] | None:
        """Let the user open a channel, or raise NotAuthorized. Return what is to be done once the channel is open."""
        if channel in Relay.CHANNELS and self.relay.knows(user):
            return None
        member = self._member(user)
        allowed = channel in (CONTROL, CALLS, TRIAL) if member.kind == "site" else channel.startswith(f"{CALLS} ")
        if not allowed:
            self.refusals.add(member.name, "open a channel", "", f"{channel!r} is not for its kind")
            raise NotAuthorized("that channel is not for this kit")
        if channel == CONTROL:
            self.other_releases.pop(member.name, None)
            return lambda: self._site_handlers.on_connected(member.name)
        if (user, channel) not in self._calls:
            handlers = self._site_handlers if member.kind == "site" else self._admin_handlers
            self._calls[user, channel] = Rpc(
                lambda data: self._listener.send(user, channel, [data]),
                FromSite if member.kind == "site" else FromAdmin,
                lambda request: handlers.serve(self._member(user), request),
                lambda reason: self.refusals.add(member.name, "send a request", "", reason),
                STOPPABLE,
            )
        return self._calls[user, channel].repeat

    def _on_daemon(self, user: str, daemon: str, address: str) -> None:
        if (member := self._member(user)).kind == "site":
            self.presence.greet(member.name, daemon, self.origins.get(address, address))

    def _on_ping(self, user: str, channel: str) -> None:
        """A daemon that was paused goes on with its old connection, so only this shows that it is back."""
        member = self.roster.by_key(bytes.fromhex(user))
        if channel == CONTROL and member and member.name in self.present and not self._barred(member):
            self.presence.note_here(member.name)

    def _on_other_release(self, user: str, release: PeerRelease) -> None:
        if (member := self.roster.by_key(bytes.fromhex(user))) is None:
            return  # a job process, whose daemon answers for it
        if member.kind == "site":
            self.other_releases[member.name] = release
        behind = member.name if release < RELEASE else "the server"
        reason = f"it runs ccwf {release} and the server runs {RELEASE}, so {behind} needs an upgrade"
        self.refusals.add(member.name, "connect", "", reason)

    def _on_gone(self, user: str, channel: str) -> None:
        if calls := self._calls.pop((user, channel), None):
            calls.close()

    def _on_tampering(self, user: str, reason: str) -> None:
        self.refusals.add(self.relay.site_of(user), "send a message", "", reason)

    def _on_message(self, user: str, channel: str, frames: Frames) -> None:
        if channel == BULK and len(frames) == 1:
            self.relay.give_ticket(user, self._plain_port)
            return
        if channel in Relay.CHANNELS:
            self.relay.forward(user, channel, frames)
            return
        try:
            member = self._member(user)
        except NotAuthorized:
            self._listener.forget(user)
            return
        try:
            if channel == CONTROL:
                self._site_handlers.on_envelope(member.name, decode_message(frames[0], Envelope[Up]))
            else:
                self._calls[user, channel].receive(frames[0])
        except ProtocolError as error:
            self.refusals.add(member.name, "send a message", "", str(error))
