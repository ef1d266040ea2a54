"""Memory for large models: reused, since fresh pages are slow to touch, and lent to user code without a copy.

On Linux a large buffer is an anonymous file. User code gets a private mapping of it, in which the kernel copies only
the pages that the code writes to. Elsewhere, and for small models, these are plain arrays and plain copies.
"""

import mmap
import os
import weakref
from collections import deque
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
LARGE = 4 * 2**20


class _File(mmap.mmap):
    descriptor: int


class _Loan(mmap.mmap):
    lender: Bytes  # pages that were not written to still show the lender's, so it must not be reused meanwhile


_spare: deque[_File] = deque(maxlen=1)  # one is enough: a round lets go of a model for each that it takes


def allocate(size: int) -> Bytes:
    """Its content is undefined."""
    if size < LARGE or not hasattr(os, "memfd_create"):
        return np.empty(size, np.uint8)
    try:
        file = _spare.pop()
    except IndexError:
        file = None
    if file is None or len(file) != size:
        del file
        try:
            file = _new_file(size)
        except OSError:  # out of descriptors, or in a sandbox that forbids it
            return np.empty(size, np.uint8)
    data = np.ndarray(size, np.uint8, file)
    weakref.finalize(data, _spare.append, file).atexit = False  # every view of `data` keeps it alive
    return data


def private_copy(data: Bytes) -> Bytes | None:
    """A writable copy that costs nothing until it is written to, or None if `data` cannot be lent."""
    if not isinstance(data.base, _File):
        return None
    try:
        loan = _Loan(data.base.descriptor, data.size, access=mmap.ACCESS_COPY)
    except OSError:
        return None
    loan.lender = data
    return np.ndarray(data.size, np.uint8, loan)


def _new_file(size: int) -> _File:
    descriptor = os.memfd_create("ccwf model")
    try:
        os.ftruncate(descriptor, size)
        file = _File(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    file.descriptor = descriptor
    weakref.finalize(file, os.close, descriptor)
    return file


os.register_at_fork(after_in_child=_spare.clear)  # a child would share it with its parent
