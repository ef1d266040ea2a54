"""The count of the bytes that this process has exchanged with other participants."""

from collections.abc import Callable


class Traffic:
    """Bytes of messages, without the framing of ZeroMQ and TCP. A site's daemon adds those of its job processes."""

    def __init__(self) -> None:
        self.sent = 0
        self.received = 0
        self.on_change: Callable[[], None] = lambda: None

    def add(self, *, sent: int = 0, received: int = 0) -> None:
        self.sent += sent
        self.received += received
        self.on_change()


TRAFFIC = Traffic()
