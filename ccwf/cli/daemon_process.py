"""What a daemon's process sets up before anything else: its signals, its limit on descriptors, and an init."""

import os
import resource
import signal
from contextlib import suppress
from typing import NoReturn

DESCRIPTORS = 65536
_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def become_daemon() -> None:
    """Call this while the process has one thread. As process 1, it returns in a child."""
    signal.signal(signal.SIGHUP, lambda *_: None)  # until the loop takes it. Children would inherit SIG_IGN
    _allow_more_descriptors()
    if os.getpid() == 1:
        _continue_under_init()


def _allow_more_descriptors() -> None:
    """Each connection takes three or four descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _continue_under_init() -> None:
    """Fork, and leave process 1 to reap the orphans of a container.

    A daemon that reaped them itself would also take the exit codes that asyncio and subprocess are waiting for.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    if daemon := os.fork():
        _be_init(daemon)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _be_init(daemon: int) -> NoReturn:
    """Pass signals on to the daemon, reap whatever ends, and exit as the daemon does."""
    while True:
        if (number := signal.sigwait({*_PASSED_ON, signal.SIGCHLD})) != signal.SIGCHLD:
            os.kill(daemon, number)
            continue
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            if pid == daemon:
                code = os.waitstatus_to_exitcode(status)
                os._exit(code if code >= 0 else 128 - code)
