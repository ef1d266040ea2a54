"""Waiting for processes to end, on a machine that may be busy."""

import os
import time
from contextlib import suppress

import psutil


def still_alive(processes, within=0):
    deadline = time.monotonic() + within
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        psutil.wait_procs(processes, timeout=0.05)  # it would wait in vain for an orphan that nobody reaps
    return processes


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def under_load(seconds):
    """A promise of `seconds` holds for a process that has a core, and stretches with the queue for one."""
    running = sum(process.info["status"] == psutil.STATUS_RUNNING for process in psutil.process_iter(["status"]))
    return seconds * max(1, max(os.getloadavg()[0], running) / psutil.cpu_count())
