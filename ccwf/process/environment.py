"""How a child process of ours is started, and how it takes its memory."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

# A round allocates and frees a model's worth of memory, in the job's code and in ZeroMQ's messages. So glibc's
# allocator starts with the thresholds that it would otherwise only grow to, and asks for huge pages.
_MMAP_FROM, _TRIM_FROM = 2**25, 2**27
_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={_MMAP_FROM}:glibc.malloc.trim_threshold={_TRIM_FROM}"


def python_command(module: str) -> list[str]:
    """-P keeps the working directory, which is a job's folder, from hiding the modules that the engine imports."""
    return [sys.executable, "-P", "-u", "-m", module]


def with_environment(changes: Mapping[str, str]) -> dict[str, str]:
    """This process's, with import paths that still hold in another working directory."""
    paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    imports = {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}
    tunables = ":".join(filter(None, (_MALLOC, os.environ.get("GLIBC_TUNABLES"))))
    return {**os.environ, **imports, **({} if _malloc_is_tuned() else {"GLIBC_TUNABLES": tunables}), **changes}


def keep_free_memory() -> None:
    """The same thresholds for a process that is running, as a relay would fault in fresh pages for every chunk."""
    if not _malloc_is_tuned() and (mallopt := _glibc("mallopt")):
        mallopt(-3, _MMAP_FROM)  # M_MMAP_THRESHOLD
        mallopt(-1, _TRIM_FROM)  # M_TRIM_THRESHOLD


def return_free_memory() -> None:
    """glibc keeps what is freed in the middle of its heap, such as a model that was built or exported once."""
    if trim := _glibc("malloc_trim"):
        trim(0)


def _malloc_is_tuned() -> bool:
    named = any(f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("MMAP", "TRIM"))
    return named or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")


def _glibc(function: str) -> Callable[..., int] | None:
    import ctypes

    return getattr(ctypes.CDLL(None), function, None)
