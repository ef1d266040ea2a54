"""Find the file that configures a job, or say where the job is that the user probably meant."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..errors import ConfigError, escaped, listing, suggest
from .files.folder import JOB_FILE, WORKSPACE_MARKER
from .integration import foreign_job_file_in, foreign_job_files, integrations

_NO_JOBS_WITHIN = {WORKSPACE_MARKER, "pyvenv.cfg", "conda-meta"}  # a search skips a directory that holds one
MAX_LEVELS = 6  # of directories that a search goes up or down
MAX_ENTRIES = 50_000  # of all the directories that one search reads


def job_file(given: Path) -> Path:
    """The job.yaml of the folder `given`, or an integration's job file. Raises a ConfigError if there is none.

    An integration's archive is unpacked, and stands for its folder.
    """
    job_files = (JOB_FILE, *foreign_job_files())
    try:
        folder = given.parent if given.name in job_files and given.is_file() else given
        for integration in integrations():
            if given.suffix == integration.archive_suffix and given.is_file():
                folder = integration.unpack(given)
        if folder.is_dir():
            # Asking the file system would find Job.yaml on macOS, and the job would then fail at a Linux site.
            names = sorted(path.name for path in folder.iterdir())
            if JOB_FILE in names:
                return folder / JOB_FILE
            if found := foreign_job_file_in(folder):
                return folder / found[0]
            titles = [
                JOB_FILE,
                *(integration.job_file_title for integration in integrations() if integration.job_files),
            ]
            problem = f"this folder has no {', nor '.join(titles)}.{_advice(folder, names)}"
        elif folder.exists():
            problem = f"this is a file. Give a job's folder, which holds a file called {JOB_FILE}.{_job_above(folder)}"
        else:
            is_archive = any(folder.suffix == integration.archive_suffix for integration in integrations())
            nearby = (path.name for path in folder.parent.glob(f"*{folder.suffix}" if is_archive else "*/"))
            problem = f"no such {'file' if is_archive else 'folder'}.{suggest(folder.name, nearby)}"
    except OSError as error:
        problem = f"cannot read it: {error.strerror}."
    raise ConfigError(escaped(f"{given}: {problem}"))


def _advice(folder: Path, names: list[str]) -> str:
    """A sentence to append for a folder that holds the entries `names` and no job file, or nothing."""
    for name in names:
        if name.lower().startswith((JOB_FILE, "job.yml")):
            return f" Rename {name!r}."
    if below := [repr(str(path)) for path in _jobs_below(folder)]:
        return f" Did you mean {below[0]}?" if len(below) == 1 else f" Did you mean one of {listing(below, 5)}?"
    if above := _job_above(folder):
        return above
    for integration in integrations():
        if advice := integration.advice(folder):
            return f" {advice}"
    return ""


def _job_above(path: Path) -> str:
    """A sentence to append if the path lies within a job's folder, or nothing."""
    for parent in path.resolve().parents[:MAX_LEVELS]:
        with suppress(OSError):
            if _is_job(parent, {entry.name for entry in parent.iterdir()}):
                shown = str(parent) if path.is_absolute() else os.path.relpath(parent)
                return f" It is part of a job. Did you mean {shown!r}?"
    return ""


def _jobs_below(folder: Path) -> Iterator[Path]:
    """The jobs within `folder`, nearest first. The search is bounded, since that may be a home or a data set."""
    waiting = deque([(folder, 0)])
    budget = MAX_ENTRIES
    while waiting and budget > 0:
        directory, level = waiting.popleft()
        with suppress(OSError), os.scandir(directory) as listed:
            entries = {entry.name: entry for entry in islice(listed, MAX_ENTRIES // 10)}
            budget -= len(entries) + 10  # an empty directory takes time too
            if _is_job(directory, entries):
                yield directory
            elif level < MAX_LEVELS and _NO_JOBS_WITHIN.isdisjoint(entries):
                inner = sorted(name for name, entry in entries.items() if entry.is_dir() and name[0] != ".")
                waiting.extend((directory / name, level + 1) for name in inner)


def _is_job(directory: Path, names: Collection[str]) -> bool:
    if JOB_FILE in names:
        return True
    found = any(name in names for name in foreign_job_files()) and foreign_job_file_in(directory)
    return bool(found and found[1].is_job(directory))
