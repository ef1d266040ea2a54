"""The simulations that tests run in their own process share fork servers, whose imports are most of a tiny one's cost.

A simulation in another process, such as `ccwf simulate`, still starts and stops its own.
"""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

from ccwf.process.fork_server import open_fork_server


def _variables():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


@contextmanager
def shared_fork_servers():
    usual = _variables()
    running = {}

    def open_shared(environment, libraries):
        if _variables() != usual:  # the test has set a variable, which its processes must have from their start
            return open_fork_server(environment, libraries)
        key = (frozenset(environment.items()), tuple(libraries))
        if key not in running:
            running[key] = stack.enter_context(open_fork_server(environment, libraries))
        return nullcontext(running[key])

    with ExitStack() as stack, patch("ccwf.simulation.simulate.open_fork_server", open_shared):
        yield
