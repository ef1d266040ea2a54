"""An event loop that may be held at a breakpoint for any length of time."""

import asyncio
import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class _TimedSelector(selectors.DefaultSelector):
    """A selector that adds up the time for which it has waited."""

    waited = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        began = time.monotonic()
        ready = super().select(timeout)
        self.waited += time.monotonic() - began
        return ready


class DebugLoop(asyncio.SelectorEventLoop):
    """A loop whose clock runs only while it has nothing to do, so that no timeout counts the time at a breakpoint."""

    def __init__(self) -> None:
        self._timed = _TimedSelector()
        super().__init__(self._timed)

    def time(self) -> float:
        return self._timed.waited

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """Run the function in this thread. It may be a job's strategy or filter, and have a breakpoint too."""
        result: asyncio.Future[T] = self.create_future()

        def run() -> None:
            if not result.cancelled():
                try:
                    with no_running_loop():
                        value = func(*args)
                except BaseException as error:
                    if not result.cancelled():
                        result.set_exception(error)
                else:
                    if not result.cancelled():
                        result.set_result(value)

        self.call_soon(run)
        return result


@contextmanager
def no_running_loop() -> Iterator[None]:
    """Hide this thread's running loop, such as a notebook's, so that the block can run a loop of its own."""
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    if task is not None:
        asyncio._leave_task(task.get_loop(), task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task is not None:
            asyncio._enter_task(task.get_loop(), task)
