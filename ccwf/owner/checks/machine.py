"""The checks of a site's own machine: its data paths, its disk and its GPUs."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...errors import Error
from ...kit.settings import SETTINGS
from ...process.machine_info import nvidia_gpus
from ..session import OwnerSession
from .verdict import Verdict

MIN_FREE = 2**30  # bytes. A job's code alone may take half of it.


def check_data(session: OwnerSession) -> Iterator[Verdict]:
    """Try to read each path under `data`, as a job would."""
    data = session.settings().data
    if data is None:
        yield Verdict("data", f"{SETTINGS} names no data, so only jobs that need none can run")
    elif isinstance(data, str):
        yield _try_path("data", data)
    else:
        for job_name, path in data.items():
            yield _try_path(f"data for {job_name}", path)


def _try_path(subject: str, path: str) -> Verdict:
    if "://" in path:
        return Verdict(subject, "it is a URL, which only a job's own code can try")
    try:
        if Path(path).is_dir():
            with os.scandir(path) as entries:
                if next(entries, None) is None:
                    return Verdict(subject, f"{path} is an empty folder", "Put the data there, or mount it.")
        else:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # a pipe must not hold the check up
    except PermissionError:
        return Verdict(subject, f"{path} may not be read", "Let the user who runs the site read it.")
    except OSError as error:
        return Verdict(subject, f"{path}: {error.strerror}", f"Correct `data` in {SETTINGS}, or mount the data.")
    return Verdict(subject, f"{path} can be read")


def check_disk(session: OwnerSession) -> Iterator[Verdict]:
    """Try to write where the site keeps its jobs, and see how much room is left there."""
    folder = next(path for path in (session.state, *session.state.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
        free = shutil.disk_usage(folder).free
    except OSError as error:
        fix = f"Let the user who runs the site write there, or name another folder as `state` in {SETTINGS}."
        yield Verdict("disk", f"cannot write to {folder}: {error.strerror}", fix)
        return
    found = f"{folder} has {free / 2**30:,.1f} GiB free"
    if free < (reserve := session.settings().min_free_mib or 0) * 2**20:
        yield Verdict("disk", found, f"Make room: no job starts with less than min_free_mib, {reserve:,} MiB.")
    else:
        fix = "Make room: a job needs several times its model's size."
        yield Verdict("disk", found, None if free >= MIN_FREE else fix)


def check_gpus(session: OwnerSession) -> Iterator[Verdict]:
    """Ask NVIDIA's driver for its GPUs. A machine without that driver is fine, since jobs can run on its CPUs."""
    try:
        gpus = nvidia_gpus()
    except Error as error:
        fix = "See that NVIDIA's driver is loaded, and that the user who runs the site may open /dev/nvidia*."
        yield Verdict("GPUs", str(error), fix)
    else:
        yield Verdict("GPUs", "; ".join(gpus) or "none were found, since nvidia-smi is not installed")
