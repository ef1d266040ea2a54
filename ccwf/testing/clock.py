"""An asyncio loop whose clock jumps to the next timer, so that an hour passes in no time."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
WATCHED = ContextVar("ccwf_timers_are_watched", default=False)
"""Set in a task to have `has_watched_timer` count its timers, and those of the tasks that it starts."""


class _Selector(selectors.SelectSelector):
    """A selector that moves the clock on where a real one would wait."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise AssertionError("deadlock: every task waits, and no timer is set")
        self.now += timeout
        return []


class FakeClockLoop(asyncio.SelectorEventLoop):
    """A loop without sockets or threads, whose time passes only while all of its tasks wait."""

    def __init__(self) -> None:
        self._clock = _Selector()
        super().__init__(self._clock)
        self._clock_resolution = 1e-7
        self._watched: WeakSet[asyncio.TimerHandle] = WeakSet()

    def time(self) -> float:
        return self._clock.now

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        timer = super().call_at(when, callback, *args, context=context)
        if WATCHED.get() and asyncio.current_task(self) is not None:
            self._watched.add(timer)
        return timer

    def has_watched_timer(self) -> bool:
        """Whether a watched task sleeps, or waits with a time limit."""
        return any(not timer.cancelled() and timer.when() >= self.time() for timer in self._watched)

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """Call the function at once, since the clock would not wait for a thread."""
        future: asyncio.Future[T] = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def _write_to_self(self) -> None:
        pass  # there are no other threads to wake it for


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it on a fake clock. This also fails on an exception in a callback, which asyncio would only log."""
    errors: list[dict[str, Any]] = []
    with asyncio.Runner(loop_factory=FakeClockLoop) as runner:
        runner.get_loop().set_exception_handler(lambda loop, context: errors.append(context))
        try:
            return runner.run(coroutine)
        finally:
            for context in errors:
                raise context.get("exception") or AssertionError(context["message"])
