"""An asyncio loop whose clock jumps to the next timer, so that an hour passes in no time."""

import asyncio
import functools
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise AssertionError("deadlock: every task waits, and no timer is set")
        self.now += timeout
        return []


class FakeClockLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)
        self._clock_resolution = 1e-7

    def time(self):
        return self._clock.now

    def _write_to_self(self):
        pass  # there are no other threads to wake it for


def run(coroutine):
    """Also fails on an exception in a callback, which asyncio would only log."""
    errors = []
    with asyncio.Runner(loop_factory=FakeClockLoop) as runner:
        runner.get_loop().set_exception_handler(lambda loop, context: errors.append(context))
        try:
            return runner.run(coroutine)
        finally:
            for context in errors:
                raise context.get("exception") or AssertionError(context["message"])


def on_fake_clock(test):
    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        run(test(*args, **kwargs))

    return wrapper
