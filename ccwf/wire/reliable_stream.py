"""Exactly-once, in-order delivery over a link that may lose, repeat and reorder.

Nothing is sent twice on a mere timeout, since the other end may be busy for an hour. The sender sends a small probe
instead. The echo says what has arrived, and whatever went out before the probe and is not covered was lost.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

T = TypeVar("T")
U = TypeVar("U")
IN_FLIGHT = 128  # items that are sent and not yet acknowledged
FIRST_PROBE = 0.25  # seconds
SLOWEST_PROBE = 2.0


class Segment(Struct, Generic[T], frozen=True, array_like=True):
    """What a stream puts on the link: an item, a probe, or the echo of a probe.

    `sent` and `received` count the items that the segment's sender has sent and taken.
    """

    kind: Literal["data", "probe", "echo"]
    number: Annotated[int, Meta(ge=0)]
    """The item's index. In a probe and its echo, how many items had been sent before the probe."""
    sent: Annotated[int, Meta(ge=0)]
    received: Annotated[int, Meta(ge=0)]
    item: T | None = None
    connection: int = 0
    """In a probe and its echo, how often the prober had reconnected."""


class Prober:
    """A timer that calls `probe` at growing intervals for as long as it is armed."""

    def __init__(self, probe: Callable[[], None]) -> None:
        self._probe = probe
        self._timer: asyncio.TimerHandle | None = None

    def arm(self, delay: float = FIRST_PROBE) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay, self._fire, delay)

    def disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _fire(self, delay: float) -> None:
        self._timer = None
        self.arm(min(2 * delay, SLOWEST_PROBE))
        self._probe()


class ReliableStream(Generic[T, U]):
    """One end of a stream, which sends items of type T and receives items of type U.

    The peer counts as not reachable while it is silent, or while lost items have yet to be repeated.
    """

    def __init__(
        self,
        transmit: Callable[[Segment[T]], None],
        deliver: Callable[[U], None],
        on_reachable: Callable[[bool], None] = lambda reachable: None,
    ) -> None:
        self._transmit = transmit
        self._deliver = deliver
        self._on_reachable = on_reachable
        self._outbox: deque[T] = deque()  # the items that are not acknowledged, whether sent or not
        # These count items since the stream began.
        self._acknowledged = 0
        self._sent = 0
        self._received = 0
        self._expected = 0  # what the peer says that it has sent; `_received` is behind while it is lower
        self._lost = 0  # what an echo shows that the peer should have; `_acknowledged` is behind while it is lower
        self._unanswered = 0  # probes since the peer last showed that it hears us
        self._connection = 0
        self._prober = Prober(self._overdue)
        self._probing = False
        self._reachable = True
        self._closed = False

    @property
    def backlog(self) -> int:
        return len(self._outbox)

    @property
    def is_reachable(self) -> bool:
        return self._reachable

    def unacknowledged(self) -> list[T]:
        """The items that may not have arrived."""
        return list(self._outbox)

    def send(self, item: T) -> None:
        if not self._closed:
            self._outbox.append(item)
            self._flush()

    def reconnected(self) -> None:
        """Ask anew what has arrived. An earlier probe's echo will not do: it may be from a daemon that is gone."""
        self._connection += 1
        self._probe()

    def _probe(self) -> None:
        """Ask the peer what has arrived. The prober repeats the question until an echo comes."""
        if not self._closed:
            self._probing = True
            self._prober.arm()
            self._transmit(Segment("probe", self._sent, self._sent, self._received, None, self._connection))

    def receive(self, segment: Segment[U]) -> None:
        if self._closed or segment.received > self._sent:
            return
        late = segment.number <= self._acknowledged < self._sent  # its probe left before all that is outstanding
        if (segment.kind == "echo" and not late) or segment.received > self._acknowledged:  # so the peer hears us
            self._unanswered = 0
        self._expected = max(self._expected, segment.sent)
        if segment.received > self._acknowledged:
            for _ in range(segment.received - self._acknowledged):
                self._outbox.popleft()
            self._acknowledged = segment.received
            self._prober.disarm()
        if segment.kind == "echo":  # any echo shows a loss, also one that an older echo has overtaken
            self._lost = max(self._lost, min(segment.number, self._sent))
        if segment.kind == "probe":
            self._transmit(Segment("echo", segment.number, self._sent, self._received, None, segment.connection))
        elif segment.kind == "echo" and self._probing and segment.connection == self._connection:
            self._probing = False
            if not self._outbox:
                self._prober.disarm()
            if self._acknowledged < segment.number:
                self._transmit_from(self._acknowledged, self._sent)
        self._flush()
        item = segment.item if segment.kind == "data" and segment.number == self._received else None
        if item is not None:
            self._received += 1
        caught_up = self._received >= self._expected and self._acknowledged >= self._lost
        self._set_reachable(caught_up and self._unanswered <= 1)
        if item is not None:
            self._deliver(item)

    def pause(self) -> None:
        """Stop probing until there is new traffic."""
        self._prober.disarm()

    def close(self) -> None:
        self._closed = True
        self._outbox.clear()
        self._prober.disarm()

    def _flush(self) -> None:
        """Send the waiting items for which the window has room."""
        first = self._sent
        self._sent = self._acknowledged + min(len(self._outbox), IN_FLIGHT)
        self._transmit_from(first, self._sent)
        if self._outbox or self._probing:
            self._prober.arm()
        if first < self._sent and len(self._outbox) >= IN_FLIGHT:
            self._probe()  # the window is full, so ask for the acknowledgement now

    def _transmit_from(self, first: int, end: int) -> None:
        items = list(islice(self._outbox, first - self._acknowledged, end - self._acknowledged))
        for number, item in enumerate(items, first):
            self._transmit(Segment("data", number, number + 1, self._received, item))

    def _overdue(self) -> None:
        self._unanswered += 1
        if self._unanswered > 1:
            self._set_reachable(False)
        self._probe()

    def _set_reachable(self, reachable: bool) -> None:
        if reachable != self._reachable:
            self._reachable = reachable
            if reachable and self._outbox:  # without back-off, so that a new silence shows as soon as the first did
                self._prober.disarm()
                self._prober.arm()
            self._on_reachable(reachable)
