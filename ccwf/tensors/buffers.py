"""Memory for models. A large one gets huge pages, since small fresh pages take several times longer to touch."""

import ctypes
import fcntl
import functools
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import shareable

Bytes: TypeAlias = NDArray[np.uint8]
_Pages = TypeVar("_Pages", bound=mmap.mmap)
LARGE = 4 * 2**20
MAX_SHARED = 16  # shared buffers at a time, since each takes one of the process's file descriptors
_HUGE_PAGE = 2 * 2**20
_F_SEAL_FUTURE_WRITE = 0x10  # these three are Linux's, and Python has no names for them
_FEW_FILES_FROM = 32 * 2**20  # bytes
_MAP_FIXED = 0x10  # and the same on macOS
_MADV_COLLAPSE = 25


class _SharedPages(mmap.mmap):
    """Memory that another process can read through `descriptor`. Only this mapping can ever write to it."""

    descriptor: int
    model_size: int
    start: int
    """The offset of the model within this mapping."""


class FilePages(mmap.mmap):
    """A file's content, which the kernel can take out of memory and bring back."""


# The private buffer that was freed last. One is enough, since a round lets go of a model for each that it takes.
_spare: deque[mmap.mmap] = deque(maxlen=1)
_shared_spare: deque[_SharedPages] = deque(maxlen=0)  # likewise, after `reuse_shared_memory`
_shared: weakref.WeakSet[_SharedPages] = weakref.WeakSet()


def allocate(size: int) -> Bytes:
    """Its content is undefined. A large one starts on a page, as writes that bypass the page cache need."""
    if size < LARGE:
        return np.empty(size, np.uint8)
    pages = _take_spare(_spare, size) or _map_private(size)
    data = np.ndarray(size, np.uint8, pages)
    weakref.finalize(data, _spare.append, pages).atexit = False  # every view of `data` keeps it alive
    return data


def allocate_shared(size: int) -> Bytes:
    """As `allocate`, for a model that the executor's process may be given, and can then read where it is.

    The memory is private if the model is small, or if the system cannot close shared memory to other writers.
    It is not for arrays that a job's code gets: a fork of that code would write to its parent's.
    """
    if size < LARGE or sys.platform != "linux":
        return allocate(size)
    pages = _take_spare(_shared_spare, size + _HUGE_PAGE)
    if pages is None and len(_shared) < MAX_SHARED:
        with suppress(AttributeError, OSError):  # a Python that was built without memfd, or a kernel before 5.1
            pages = _map_shared(size)
    if pages is None:
        return allocate(size)
    data = np.ndarray(size, np.uint8, pages, pages.start)
    weakref.finalize(data, _shared_spare.append, pages).atexit = False
    return data


def reuse_shared_memory() -> None:
    """From now on, let `allocate_shared` in this process reuse the buffer that was freed last, as `allocate` does.

    A process that was given one model can then read the next one in that memory, so it must not be a confined one.
    """
    global _shared_spare
    _shared_spare = deque(maxlen=1)


def drop_spares() -> None:
    """Give the system the buffers that are kept for the next model."""
    _spare.clear()
    _shared_spare.clear()


def descriptor_of(data: Bytes) -> int | None:
    """The descriptor through which another process can map `data`, or None if its memory is not shared."""
    pages = pages_of(data)
    return pages.descriptor if isinstance(pages, _SharedPages) and pages.model_size == data.size else None


def map_read_only(descriptor: int, size: int) -> Bytes:
    """The first bytes of a file. The caller may close `descriptor` afterwards.

    Before Python 3.13, `mmap` keeps a descriptor for each file, and a simulation may map one for each of its sites.
    So a small file is mapped without one. Large files are few, and their rounds were measured to be slower that way.
    """
    if size >= _FEW_FILES_FROM:
        return np.ndarray(size, np.uint8, FilePages(descriptor, size, access=mmap.ACCESS_READ))
    if not 0 < size <= os.fstat(descriptor).st_size:
        raise ValueError("the file is empty or too short")
    data = np.ndarray(size, np.uint8, FilePages(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    _map_at(data.ctypes.data, size, mmap.PROT_READ, descriptor)
    return data


def page_out(data: Bytes) -> None:
    """Stop holding `data` in this process's memory, if it is mapped from a file. It stays readable.

    `data` may be a slice. Its pages stay in the kernel's cache for as long as nothing else needs the memory.
    """
    if data.size and isinstance(pages := pages_of(data), FilePages):
        offset = data.ctypes.data - np.frombuffer(pages, np.uint8).ctypes.data
        before = offset % mmap.PAGESIZE
        pages.madvise(mmap.MADV_DONTNEED, offset - before, before + data.size)


def pages_of(data: object) -> object:
    """The object that owns the memory of an array."""
    while isinstance(data, np.ndarray):
        data = data.base
    return data


def _take_spare(spare: deque[_Pages], size: int) -> _Pages | None:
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


def _map_shared(size: int) -> _SharedPages:
    """A memfd, unlike a file in /dev/shm, has no limit but the machine's memory."""
    assert sys.platform == "linux"
    pages = _SharedPages(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    pages.model_size = size
    pages.descriptor = os.memfd_create("ccwf-model", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    weakref.finalize(pages, os.close, pages.descriptor).atexit = False
    os.ftruncate(pages.descriptor, size)
    pages.start = _map_on_huge_page(pages)
    # Shared memory gets huge pages only on request, and only where it has a page already.
    np.ndarray(size, np.uint8, pages, pages.start)[::_HUGE_PAGE] = 0
    with suppress(OSError):  # a kernel before 6.1, or one that has no huge pages to give
        pages.madvise(_MADV_COLLAPSE, pages.start, size)
    fcntl.fcntl(pages.descriptor, fcntl.F_ADD_SEALS, _F_SEAL_FUTURE_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    _shared.add(pages)
    return pages


def _map_on_huge_page(pages: _SharedPages) -> int:
    """Map the memfd over the range that `pages` has reserved, from its first huge page on. Returns that offset.

    Linux gives huge pages only to a mapping that starts on one, and Python cannot choose a mapping's address.
    """
    reserved = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    start = -reserved % _HUGE_PAGE
    _map_at(reserved + start, pages.model_size, mmap.PROT_READ | mmap.PROT_WRITE, pages.descriptor)
    return start


def _map_at(address: int, size: int, access: int, descriptor: int) -> None:
    """Map a file over a range that an `mmap` has reserved. That object unmaps it in the end."""
    if _c_mmap()(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _c_mmap() -> Callable[..., int | None]:
    c_mmap = ctypes.CDLL(None, use_errno=True).mmap
    c_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    c_mmap.restype = ctypes.c_void_p
    return c_mmap
