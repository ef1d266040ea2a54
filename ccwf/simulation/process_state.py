"""What a simulation changes in its caller's process, and puts back.

Simulations may overlap in several threads. So the first to begin notes each setting, and the last to end restores it.
"""

import logging
import resource
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..logs.job_log import open_log
from ..trust.credentials import SERVER

_logger = logging.getLogger("ccwf.engine")
_lock = threading.Lock()
_simulations: set[int] = set()  # the threads that run one
_restore = ExitStack()


@contextmanager
def host_daemons(directory: Path, job: str, descriptors: int) -> Iterator[None]:
    """Allow the daemons of this thread that many open files, and send what they log to the log in `directory`."""
    thread = threading.get_ident()
    with open_log(directory, SERVER, job) as log, _changed_settings(descriptors):

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                if record.thread == thread:
                    log.write(record.levelno, self.format(record))

        _logger.addHandler(handler := Handler())
        try:
            yield
        finally:
            _logger.removeHandler(handler)


@contextmanager
def _changed_settings(descriptors: int) -> Iterator[None]:
    with _lock:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS starts with 256
        if not _simulations:
            _restore.callback(_logger.setLevel, _logger.level)
            _restore.callback(setattr, _logger, "propagate", _logger.propagate)
            _restore.callback(_limit_descriptors, soft, hard)
        _simulations.add(threading.get_ident())
        _logger.setLevel(logging.DEBUG)
        _logger.propagate = False
        if 0 <= soft < descriptors:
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
