"""Async tests on the fake clock of `ccwf.testing`."""

import functools

from ccwf.testing.clock import run


def on_fake_clock(test):
    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        run(test(*args, **kwargs))

    return wrapper
