"""Memory for models. That of a large model is reused, since fresh pages take several times longer to touch."""

import fcntl
import io
import mmap
import os
import sys
import weakref
from collections import deque
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import shareable

Bytes: TypeAlias = NDArray[np.uint8]
LARGE = 4 * 2**20
MAX_SHARED = 16  # shared buffers at a time, since each takes two of the process's file descriptors
_HUGE_PAGE = 2 * 2**20
_F_SEAL_FUTURE_WRITE = 0x10  # these two are Linux's, and Python has no names for them
_MADV_COLLAPSE = 25


class _SharedPages(mmap.mmap):
    """Memory that another process can read through `descriptor`. Only this mapping can ever write to it."""

    descriptor: int


class _FilePages(mmap.mmap):
    """A file's content, which the kernel can take out of memory and bring back."""


# One spare of each kind is enough: a round lets go of a model for each that it takes.
_private_spare: deque[mmap.mmap] = deque(maxlen=1)
_shared_spare: deque[mmap.mmap] = deque(maxlen=1)
_shared: weakref.WeakSet[_SharedPages] = weakref.WeakSet()


def allocate(size: int) -> Bytes:
    """Its content is undefined. A large one starts on a page, as writes that bypass the page cache need."""
    if size < LARGE:
        return np.empty(size, np.uint8)
    return _array_on(_take_spare(_private_spare, size) or _map_private(size), _private_spare)


def allocate_shared(size: int) -> Bytes:
    """As `allocate`, for a model that the executor's process may be given, and can then read where it is.

    The memory is private if the model is small, or if the system cannot seal shared memory against other writers.
    It is not for arrays that a job's code gets: a fork of that code would write to its parent's.
    """
    if size < LARGE:
        return allocate(size)
    pages = _take_spare(_shared_spare, size) or _map_shared(size)
    return allocate(size) if pages is None else _array_on(pages, _shared_spare)


def descriptor_of(data: Bytes) -> int | None:
    """The descriptor through which another process can map `data`, or None if its memory is not shared."""
    pages = _pages_of(data)
    return pages.descriptor if isinstance(pages, _SharedPages) and len(pages) == data.size else None


def map_read_only(descriptor: int, size: int) -> Bytes:
    """The first bytes of a file or of shared memory. The caller may close `descriptor` afterwards."""
    return np.ndarray(size, np.uint8, _FilePages(descriptor, size, access=mmap.ACCESS_READ))


def page_out(data: Bytes) -> None:
    """Stop holding `data` in this process's memory, if it is mapped from a file. It stays readable."""
    if isinstance(pages := _pages_of(data), _FilePages):
        pages.madvise(mmap.MADV_DONTNEED)


def _pages_of(data: object) -> object:
    while isinstance(data, np.ndarray):
        data = data.base
    return data


def _array_on(pages: mmap.mmap, spare: deque[mmap.mmap]) -> Bytes:
    data = np.ndarray(len(pages), np.uint8, pages)
    weakref.finalize(data, spare.append, pages).atexit = False  # every view of `data` keeps it alive
    return data


def _take_spare(spare: deque[mmap.mmap], size: int) -> mmap.mmap | None:
    with suppress(IndexError):
        if len(pages := spare.pop()) == size:
            return pages
    return None


def _map_private(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        raise shareable(MemoryError(f"no memory is left for a model of {size >> 20:,} MiB")) from None
    with suppress(AttributeError, OSError):  # huge pages are Linux's, and may be turned off
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _map_shared(size: int) -> _SharedPages | None:
    """A memfd, which unlike a file in /dev/shm has no limit but the machine's memory."""
    if sys.platform != "linux" or len(_shared) >= MAX_SHARED:
        return None
    try:
        with io.FileIO(os.memfd_create("ccwf-model", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+") as file:
            file.truncate(size)
            pages = _SharedPages(file.fileno(), size)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, _F_SEAL_FUTURE_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            pages.descriptor = os.dup(file.fileno())
    except (AttributeError, OSError):  # a Python that was built without memfd, or a kernel before 5.1
        return None
    weakref.finalize(pages, os.close, pages.descriptor).atexit = False
    _shared.add(pages)
    with suppress(OSError):  # shared memory gets huge pages only on request, and only where it has a page already
        np.ndarray(size, np.uint8, pages)[::_HUGE_PAGE] = 0
        pages.madvise(_MADV_COLLAPSE)
    return pages
