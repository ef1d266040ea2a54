"""A run has a temporary directory and a home of its own, and fails if a test leaves a process behind."""

import gc
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.fork_servers import shared_fork_servers
from tests.support.invariants import checked_supervisors, raise_first
from tests.support.processes import still_alive

# These start first, so that no worker is left with a long file while the others are idle.
LONGEST = [
    "tests/runtime/test_recovery_simulation.py",
    "tests/simulation/test_ray.py",
    "tests/deployment/",
    "tests/end_to_end/",
    "tests/websocket/test_through_proxies.py",
    "tests/docs/test_pages_run.py",
    "tests/executors/",
    "tests/report/test_page_in_browser.py",
    "tests/admin/",
    "tests/simulation/",
    "tests/integrations/nvflare/test_runs.py",
]
SCRATCH = pytest.StashKey[Path]()


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a worker of xdist inherits all this
        return
    scratch = config.stash[SCRATCH] = Path(tempfile.mkdtemp(prefix="ccwf-"))  # short, as sockets' paths must be
    (scratch / "home").mkdir()
    tempfile.tempdir = str(scratch)
    os.environ.update(
        TMPDIR=str(scratch),
        HOME=str(scratch / "home"),
        HYPOTHESIS_STORAGE_DIRECTORY=str(scratch / "hypothesis"),
        OMP_NUM_THREADS="1",  # the idle threads of BLAS and PyTorch spin, at the cost of the tests beside them
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from going through PyTorch's modules and thousands of tests, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _fork_servers():
    with shared_fork_servers():
        yield


@pytest.fixture(scope="session", autouse=True)
def _supervisor_errors_of_the_run():
    with checked_supervisors() as errors:
        yield errors


@pytest.fixture(autouse=True)
def supervisor_errors(_supervisor_errors_of_the_run):
    """Fails the test if a supervisor in this process breaks an invariant. A test that means it to clears the list."""
    yield _supervisor_errors_of_the_run
    raise_first(_supervisor_errors_of_the_run)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONGEST])


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    if (scratch := session.config.stash.get(SCRATCH, None)) is None:
        return
    started, terminal = _started_by_tests(scratch), session.config.get_terminal_writer()
    for process in still_alive(started, within=10):
        with suppress(psutil.Error):
            terminal.line(f"\n{started[process]} left a process behind: {' '.join(process.cmdline())}", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            process.kill()
    if session.exitstatus != pytest.ExitCode.TESTS_FAILED:
        session.config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    else:
        terminal.line(f"\nThe files of this run are kept in {scratch}")


def _started_by_tests(scratch):
    """Each with the name of its test. Even an orphan in a session of its own still has the run's environment."""
    found = {}
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        if variables.get("TMPDIR") == str(scratch) and "PYTEST_CURRENT_TEST" in variables:
            found[process] = variables["PYTEST_CURRENT_TEST"]
    return found
