"""Copies of a model in shared memory that cost nothing until they are written to.

Most training code only reads the weights that it is given, into a network of its own, and then lets go of them. So it
gets a private mapping of the engine's memory, of which the kernel copies a page when the code writes to it.

The other pages are still the engine's, which may put another model there after the call. So `detach_copies` must come
first. That, and copying page by page, is several times slower than a plain copy. Once a process has needed either, its
code gets plain copies.
"""

import functools
import mmap
import os
import sys
import weakref

import numpy as np

from .buffers import Bytes, FilePages, pages_of

_MADV_POPULATE_WRITE = 23  # Linux's, and Python has no name for it
_SAMPLES = 32  # places at which a copy is compared with its original
_SAMPLE_BYTES = 256


class _GivenPages(FilePages):
    """A model in another process's shared memory, which can be mapped again through `descriptor`."""

    descriptor: int


_attached: dict[mmap.mmap, weakref.finalize] = {}  # type: ignore[type-arg]  # the copies in use, and what ends each
_pays = True  # false once the code has kept a copy, or has written to much of one


def map_given(descriptor: int, size: int) -> Bytes:
    """A read-only model in shared memory, for `copy_on_write`. The caller may close `descriptor` afterwards."""
    pages = _GivenPages(descriptor, size, access=mmap.ACCESS_READ)
    pages.descriptor = os.dup(descriptor)
    weakref.finalize(pages, os.close, pages.descriptor).atexit = False
    return np.ndarray(size, np.uint8, pages)


def copy_on_write(original: Bytes) -> Bytes | None:
    """A writable copy of what `map_given` has returned. None for other memory, or if a plain copy is better."""
    given = pages_of(original)
    if not (_pays and isinstance(given, _GivenPages) and len(given) == original.size and _can_detach()):
        return None
    pages = mmap.mmap(given.descriptor, original.size, access=mmap.ACCESS_COPY)
    copy = np.ndarray(original.size, np.uint8, pages)
    _attached[pages] = weakref.finalize(copy, _on_dropped, pages, original)  # every view of `copy` keeps it alive
    _attached[pages].atexit = False
    return copy


def detach_copies() -> None:
    """Give each copy that is still in use pages of its own, at the same address. Other threads may use it meanwhile."""
    global _pays
    for pages, finalizer in _attached.copy().items():
        _pays = False
        pages.madvise(_MADV_POPULATE_WRITE)
        finalizer.detach()
        _attached.pop(pages, None)


def _on_dropped(pages: mmap.mmap, original: Bytes) -> None:
    """Note whether the code has written to much of its copy. A wrong guess costs only time."""
    global _pays
    _attached.pop(pages, None)
    places = [slice(at, at + _SAMPLE_BYTES) for at in range(0, original.size, original.size // _SAMPLES + 1)]
    if sum(pages[place] != original[place].tobytes() for place in places) > _SAMPLES // 8:
        _pays = False


@functools.cache
def _can_detach() -> bool:
    """Whether this system can. If so, a fork detaches too, since no call's end reaches the child."""
    try:
        works = _try_detaching()
    except (AttributeError, OSError):  # a Python that was built without memfd, or a kernel before 5.14
        return False
    if works:
        os.register_at_fork(before=detach_copies)
    return works


def _try_detaching() -> bool:
    """Detach a copy of one byte, and see that it keeps its value. QEMU reports success, and does nothing."""
    if sys.platform != "linux":
        return False
    with os.fdopen(os.memfd_create("ccwf-trial"), "wb", buffering=0) as original:
        original.write(b"a")
        with mmap.mmap(original.fileno(), 1, access=mmap.ACCESS_COPY) as copy:
            copy.madvise(_MADV_POPULATE_WRITE)
            os.pwrite(original.fileno(), b"b", 0)
            return copy[:] == b"a"
