"""Memory for large models. It is reused, since fresh pages take several times longer to touch."""

import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import shareable

Bytes: TypeAlias = NDArray[np.uint8]
LARGE = 4 * 2**20

_spare: deque[mmap.mmap] = deque(maxlen=1)  # one is enough: a round lets go of a model for each that it takes


def allocate(size: int) -> Bytes:
    """Its content is undefined. A large one starts on a page, as writes that bypass the page cache need."""
    if size < LARGE:
        return np.empty(size, np.uint8)
    pages = _take_spare(size) or _map(size)
    data = np.ndarray(size, np.uint8, pages)
    weakref.finalize(data, _spare.append, pages).atexit = False  # every view of `data` keeps it alive
    return data


def _take_spare(size: int) -> mmap.mmap | None:
    with suppress(IndexError):
        if len(pages := _spare.pop()) == size:
            return pages
    return None


def _map(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        raise shareable(MemoryError(f"no memory is left for a model of {size >> 20:,} MiB")) from None
    with suppress(AttributeError, OSError):  # huge pages are Linux's, and may be turned off
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
