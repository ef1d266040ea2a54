"""Ending a ServerApp that waits for more nodes than the job has. In Flower it would wait for ever."""

import threading
import time
from collections.abc import Callable
from typing import NoReturn

from flwr.server import SimpleClientManager

QUESTIONS = 4  # in a row, each after a sleep, which make a wait
SLEEP = 0.05  # seconds, at least, in which the thread does not compute


class NodeWatch:
    """The watch for an app that asks for the nodes, sleeps and asks again. All of them are there from the start."""

    def __init__(self, nodes: int, fail: Callable[[str], NoReturn]) -> None:
        self._nodes = nodes
        self._fail = fail
        self._questions = 0
        self._last_question = 0.0

    def note_message(self) -> None:
        self._questions = 0

    def note_question(self, *, has_open_messages: bool) -> None:
        if has_open_messages or threading.current_thread().daemon:  # a legacy app has such a thread, which always asks
            return
        idle = time.monotonic() - time.thread_time()
        if not self._questions or idle - self._last_question >= SLEEP:
            self._questions += 1
            self._last_question = idle
        if self._questions > QUESTIONS:
            self._give_up("more nodes")

    def guard_legacy_waits(self) -> None:
        """A legacy app does not ask again: it waits within Flower's client manager."""
        wait_for = SimpleClientManager.wait_for

        def guarded(manager: SimpleClientManager, num_clients: int, timeout: int = 86400) -> bool:
            if num_clients > self._nodes:
                self._give_up(f"{num_clients:,} nodes")
            return wait_for(manager, num_clients, timeout)

        SimpleClientManager.wait_for = guarded  # type: ignore[method-assign,assignment]

    def _give_up(self, wanted: str) -> NoReturn:
        self._fail(
            f"the ServerApp waits for {wanted}, and the job has {self._nodes:,}. "
            "Give it more sites, or lower the number of nodes that its strategy needs"
        )
