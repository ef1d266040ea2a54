"""The facts about a daemon's machine that the admin's command `sys_info` shows."""

import os
import platform
import shutil
from pathlib import Path

import psutil

from ..version import __version__


def machine_facts(directory: Path) -> dict[str, str | int | float]:
    """Describe this machine. Sizes are in bytes, and the free space is that of the disk that holds `directory`."""
    memory = psutil.virtual_memory()
    return {
        "ccwf": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": os.cpu_count() or 0,
        "load": round(os.getloadavg()[0], 2),
        "memory_total": memory.total,
        "memory_available": memory.available,
        "disk_free": shutil.disk_usage(directory).free,
    }
