"""How a child process of ours is started."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

# A round allocates and frees a model's worth of memory, in the job's code and in ZeroMQ's messages. So glibc's
# allocator starts with the thresholds that it would otherwise only grow to, and asks for huge pages.
_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**26}"


def python_command(module: str) -> list[str]:
    """-P keeps the working directory, which is a job's folder, from hiding the modules that the engine imports."""
    return [sys.executable, "-P", "-u", "-m", module]


def with_environment(changes: Mapping[str, str]) -> dict[str, str]:
    """This process's, with import paths that still hold in another working directory."""
    paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    imports = {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}
    return {"GLIBC_TUNABLES": _MALLOC, **os.environ, **imports, **changes}


def return_free_memory() -> None:
    """glibc keeps what is freed in the middle of its heap, such as a model that was built or exported once."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
