"""Handing a simulation's events to the caller's `on_event`.

The function runs in the thread that called `simulate`, and not on the daemons' loop. So a slow one delays no site, and
one that plots, prints in a notebook or uses a thread's own state works as it would anywhere in the caller's code.
"""

import inspect
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock

from ..errors import ConfigError
from ..protocol.events import Event
from .waiting import wait_for


class EventCallback:
    """The caller's function, and the events that it has yet to get. Once it has raised, it gets no more."""

    def __init__(self, function: Callable[[Event], object]) -> None:
        if not callable(function):
            raise ConfigError(f"on_event must be a function that takes an event, not {function!r:.60}.")
        if inspect.iscoroutinefunction(function):
            raise ConfigError("on_event must be a plain function, and not one made with `async def`.")
        self._function = function
        self._failed = False
        self._waiting: deque[Event] = deque()
        self._lock = Lock()
        self._news: Future[None] = Future()

    def add(self, event: Event) -> None:
        """Queue an event. Any thread may call this."""
        self._waiting.append(event)
        self._wake()

    def call_until(self, ended: Future[None]) -> None:
        """Call the function with each event as it comes, until `ended` is done."""
        ended.add_done_callback(lambda _: self._wake())
        while not ended.done():
            wait_for(self._news)
            with self._lock:
                self._news = Future()
            self.catch_up()

    def catch_up(self) -> None:
        """Call the function with the events that have come so far."""
        while self._waiting and not self._failed:
            self.call(self._waiting.popleft())

    def call(self, event: Event) -> None:
        try:
            self._function(event)
        except BaseException as error:
            self._failed = not isinstance(error, KeyboardInterrupt)  # which may come at any point, and is not its fault
            raise

    def _wake(self) -> None:
        with self._lock:
            if not self._news.done():
                self._news.set_result(None)
