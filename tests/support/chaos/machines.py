"""The clocks, disks and threads of the simulated machines."""

import asyncio
import errno
import fcntl
import os
import shutil
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from ccwf.gate.record import SentRecord

from .processes import Process

_SPACE = shutil.disk_usage("/")._make([2**40, 0, 2**40])


@contextmanager
def simulated_machines(has_room):
    """Put the process on the running loop's clock. `has_room` says whether a machine can write to its disk."""
    loop = asyncio.get_running_loop()
    began = int(time.time()) + 1  # whole, so that sums with it are rounded alike in every run
    open_file = os.open

    def is_full():
        return (process := Process.current()) is not None and not has_room(process.machine)

    def open_if_room(path, flags, *args, **options):
        if flags & os.O_CREAT and is_full():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return open_file(path, flags, *args, **options)

    def sync_if_room(descriptor):
        if is_full() and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def disk_usage(path):
        return _SPACE._replace(used=_SPACE.total, free=0) if is_full() else _SPACE

    async def without_a_thread(function, *args, **options):
        await asyncio.sleep(0)
        return function(*args, **options)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(time, time=lambda: began + loop.time(), monotonic=loop.time))
        stack.enter_context(patch.multiple(os, open=open_if_room, fsync=sync_if_room))
        stack.enter_context(patch.object(shutil, "disk_usage", disk_usage))
        stack.enter_context(patch.object(asyncio, "to_thread", without_a_thread))
        stack.enter_context(patch.object(SentRecord, "_sync_soon", lambda record, path: None))
        yield
