"""What a simulation changes in its caller's process, and puts back.

Simulations may overlap in several threads. So the first to begin notes the limit on open files, and the last to end
restores it.
"""

import resource
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..logs.job_log import open_log
from ..logs.routing import Field, route_logs
from ..trust.credentials import SERVER

_lock = threading.Lock()
_simulations: set[int] = set()  # the threads that run one
_restore = ExitStack()


@contextmanager
def host_daemons(directory: Path, job: str, descriptors: int, max_log_mib: int) -> Iterator[None]:
    """Allow `descriptors` open files, and send what this thread's daemons log to the log in `directory`."""
    thread = threading.get_ident()
    with open_log(directory, SERVER, job, max_log_mib) as job_log, _more_descriptors(descriptors):

        def write_own(level: int, event: str, fields: dict[str, Field]) -> None:
            if threading.get_ident() == thread:  # and not that of another simulation
                job_log.write(level, event, fields)

        with route_logs(write_own):
            yield


@contextmanager
def _more_descriptors(descriptors: int) -> Iterator[None]:
    with _lock:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS starts with 256
        if not _simulations:
            _restore.callback(_limit_descriptors, soft, hard)
        _simulations.add(threading.get_ident())
        if 0 <= soft < descriptors:  # a negative limit is none
            _limit_descriptors(descriptors if hard < 0 else min(descriptors, hard), hard)
    try:
        yield
    finally:
        with _lock:
            _simulations.remove(threading.get_ident())
            if not _simulations:
                _restore.close()


def _limit_descriptors(soft: int, hard: int) -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
