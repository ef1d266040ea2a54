"""The facts about a daemon's machine that the admin's command `sys_info` shows."""

import asyncio
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec import structs

from ..cores import cores
from ..errors import Error
from ..logs import log
from ..protocol.requests import MachineFacts
from ..sandbox.settings import ExecutorSettings
from ..sandbox.trial import packages_for_jobs
from ..version import __version__
from .environment import with_environment

GPU_PATIENCE = 20.0  # seconds for nvidia-smi, which has to wake an idle driver


class Machine:
    """A daemon's machine. It keeps its jobs in `directory`, and `executor` says how it starts their code at present."""

    def __init__(self, directory: Path, executor: Callable[[], ExecutorSettings] = ExecutorSettings) -> None:
        self._executor = executor
        self._directory = directory
        self._listing = asyncio.Lock()  # a listing starts processes, so many requests must not run at once

    async def describe(self, *, detailed: bool, shares_packages: bool = True) -> MachineFacts:
        """`detailed` adds the GPUs, and, if the owner shares them, the packages that a job's code finds."""
        memory = psutil.virtual_memory()
        facts = MachineFacts(
            ccwf=__version__,
            python=platform.python_version(),
            system=f"{platform.system()} {platform.machine()}",
            cpus=cores(),
            load=round(os.getloadavg()[0], 2),
            memory_total=memory.total,
            memory_available=memory.available,
            disk_free=shutil.disk_usage(self._directory).free,
        )
        if not detailed:
            return facts
        async with self._listing:
            gpus = await asyncio.to_thread(self._gpus)
            packages = await asyncio.to_thread(self._packages) if shares_packages else "withheld"
        return structs.replace(facts, gpus=gpus, packages=packages)

    def _gpus(self) -> list[str] | None:
        try:
            return nvidia_gpus()
        except Error as error:
            log.warning("cannot list the GPUs: %s", error)
            return None

    def _packages(self) -> dict[str, str] | None:
        try:
            packages = packages_for_jobs(self._executor(), self._directory, with_environment({}))
        except Error as error:  # its text names this machine's paths, so it stays in the log
            log.warning("cannot list the packages: %s", error)
            return None
        return {name: packages[name] for name in sorted(packages, key=str.casefold)}


def nvidia_gpus() -> list[str]:
    """The name and memory of each GPU. A machine without NVIDIA's tools has none. Raises an Error if they fail."""
    # Running it would not tell: that gives "Permission denied" if PATH has a folder which this user cannot open.
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=GPU_PATIENCE)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"nvidia-smi gave no answer: {error}") from None
    lines = (answer.stdout or answer.stderr).strip().splitlines()
    if answer.returncode or not lines:
        raise Error(f"nvidia-smi failed: {' '.join(lines).rstrip('.')}")
    return lines
