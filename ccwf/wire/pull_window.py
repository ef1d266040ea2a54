"""How much a process may have asked its peers for at a time, and in how long chunks."""

import math
from dataclasses import dataclass, field

from ..tensors.packed import CHUNK, WINDOW
from .link_estimates import LinkRate, PeerDelay

WINDOW_BYTES = WINDOW * CHUNK
MAX_PULLS = 256  # however short they are
MIN_CHUNK = WINDOW_BYTES // MAX_PULLS
_GRAIN = 4096  # bytes. A range is cut only at multiples of this, and so never within a number

FAST_LINK = 64 * 2**20  # bytes per second, from which short chunks cost more processor time than they save
CHUNK_SECONDS = 0.01  # that a chunk takes on a slow link
QUEUE_SECONDS = 0.025  # that chunks may wait on the way, so that a link which has become faster shows it
QUEUE_PART = 0.25  # of a long delay, in place of that
LANES_AT_ONCE = 6  # unless the delay needs more chunks than that. With fewer, too many receivers want one sender
SHARED_SECONDS = 1.0  # for which a link still counts as shared, since a round's transfers have gaps


@dataclass(slots=True, eq=False)
class PeerShare:
    """One peer's part of a `PullWindow`."""

    asked: int = 0
    """The bytes that are on their way from it."""
    delay: PeerDelay = field(default_factory=PeerDelay)


class PullWindow:
    """The limits on the bytes that are asked for and have not arrived. `WINDOW_BYTES` always holds.

    Several direct lanes on a slow link are also *paced*: each has short chunks, and only as many as fill its share of
    the link. With more, the link's queue grows, TCP's acknowledgements wait in it, and the lanes get uneven rates. The
    round then waits for the slowest lane while the link is half idle.
    """

    def __init__(self) -> None:
        self._rate = LinkRate()
        self._used = 0
        self._lanes = 1
        self._delivering: set[PeerShare] = set()  # the lanes with a chunk on its way that is not overdue
        self._shared_at = -math.inf
        self._counted_until = 0.0

    def share_among(self, lanes: int, now: float) -> None:
        """Take the number of peers from which this process now wants something."""
        if lanes > 1:
            self._shared_at = now
        self._lanes = max(lanes, 1)

    def is_paced(self, now: float) -> bool:
        """Whether direct lanes are paced now."""
        return self._rate.per_second < FAST_LINK and now <= self._shared_at + SHARED_SECONDS

    def paced_length(self, peer: PeerShare, left: int) -> int:
        """How many of `left` bytes to ask for on a paced lane, or 0 if its share is full. One chunk always fits."""
        share = self._filling(peer) / self._lanes
        chunks = max(round(left / self._chunk_filling(share)), 1)
        length = min(math.ceil(left / chunks / _GRAIN) * _GRAIN, left)
        return length if not peer.asked or peer.asked + length / 2 <= share else 0

    def has_room(self, peer: PeerShare, length: int, *, paced: bool) -> bool:
        """Whether that chunk may be asked for now. If not, it is the first once another has ended."""
        is_one_more = paced and not peer.asked
        if is_one_more and len(self._delivering) >= max(LANES_AT_ONCE, self._filling(peer) / self._chunk()):
            return False
        return self._used + max(length, MIN_CHUNK) <= WINDOW_BYTES

    def on_asked(self, peer: PeerShare, length: int, now: float) -> None:
        if not self._used:
            self._counted_until = now
        self._used += max(length, MIN_CHUNK)
        peer.asked += length
        self._delivering.add(peer)

    def on_overdue(self, peer: PeerShare) -> None:
        """Let another lane take this one's place, so that a slow or frozen peer holds up no other."""
        self._delivering.discard(peer)

    def on_arrived(self, peer: PeerShare, length: int, asked_at: float, now: float) -> None:
        self._rate.add(length, now - self._counted_until)
        self._counted_until = now
        peer.delay.add(now - asked_at, now)

    def on_ended(self, peer: PeerShare, length: int) -> None:
        """Free the room of a chunk that has arrived, or is no longer wanted."""
        self._used -= max(length, MIN_CHUNK)
        peer.asked -= length
        if not peer.asked:
            self._delivering.discard(peer)

    def _chunk(self) -> float:
        return max(self._rate.per_second * CHUNK_SECONDS, MIN_CHUNK)

    def _chunk_filling(self, share: float) -> float:
        """A chunk's length, stretched so that whole chunks fill `share`. With less, the rate could never rise."""
        chunk = self._chunk()
        return max(chunk, share / round(share / chunk)) if chunk < share < math.inf else chunk

    def _filling(self, peer: PeerShare) -> float:
        """The bytes on their way that would keep the link busy, if all peers were as far away as this one."""
        delay = peer.delay.seconds
        return self._rate.per_second * (delay + max(QUEUE_SECONDS, QUEUE_PART * delay))
