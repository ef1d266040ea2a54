"""Tuning of glibc's allocator. On other systems these functions do nothing.

A round allocates and frees a model's worth of memory, in the job's code and in ZeroMQ's messages. So the allocator
starts with the thresholds that it would otherwise only grow to, and asks for huge pages.
"""

import os
from collections.abc import Callable

_MMAP_FROM = 2**25
_TRIM_FROM = 2**27
_TUNABLES = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={_MMAP_FROM}:glibc.malloc.trim_threshold={_TRIM_FROM}"


def malloc_environment() -> dict[str, str]:
    """The variables that tune a child process. There are none if the user has tuned the allocator."""
    if _is_tuned():
        return {}
    return {"GLIBC_TUNABLES": ":".join(filter(None, (_TUNABLES, os.environ.get("GLIBC_TUNABLES"))))}


def keep_free_memory() -> None:
    """Give this process the same thresholds. Without them, a relay would fault in fresh pages for every chunk."""
    if not _is_tuned() and (mallopt := _glibc("mallopt")):
        mallopt(-3, _MMAP_FROM)  # M_MMAP_THRESHOLD
        mallopt(-1, _TRIM_FROM)  # M_TRIM_THRESHOLD


def return_free_memory() -> None:
    """Give the system what is free in the middle of the heap, which glibc would keep."""
    if trim := _glibc("malloc_trim"):
        trim(0)


def _is_tuned() -> bool:
    named = any(f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("MMAP", "TRIM"))
    return named or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")


def _glibc(function: str) -> Callable[..., int] | None:
    import ctypes

    return getattr(ctypes.CDLL(None), function, None)
