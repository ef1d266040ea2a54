"""Find the file that configures a job, or say where the job is that the user probably meant."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..errors import ConfigError, escaped, listing, suggest
from .folder import JOB_FILE, META_FILES, WORKSPACE_MARKER

_FILES = (JOB_FILE, *META_FILES)
_CONFIGS = "config/config_fed_*"
_NO_JOBS_WITHIN = {WORKSPACE_MARKER, "pyvenv.cfg", "conda-meta"}
MAX_LEVELS = 6
MAX_ENTRIES = 50_000  # of all the directories that one search reads


def job_file(given: Path) -> Path:
    """The job.yaml or meta file of the folder `given`. Raises a ConfigError if there is none."""
    try:
        folder = given.parent if given.name in _FILES and given.is_file() else given
        if folder.is_dir():
            # Asking the file system would find Job.yaml on macOS, and the job would then fail at a Linux site.
            names = sorted(path.name for path in folder.iterdir())
            if found := next((name for name in _FILES if name in names), None):
                return folder / found
            problem = f"this folder has no {JOB_FILE}, nor NVFlare's meta.json.{_advice(folder, names)}"
        elif folder.exists():
            problem = f"this is a file. Give a job's folder, which holds a file called {JOB_FILE}.{_job_above(folder)}"
        else:
            problem = f"no such folder.{suggest(folder.name, (path.name for path in folder.parent.glob('*/')))}"
    except OSError as error:
        problem = f"cannot read it: {error.strerror}."
    raise ConfigError(escaped(f"{given}: {problem}"))


def _advice(folder: Path, names: list[str]) -> str:
    for name in names:
        if name.lower().startswith((JOB_FILE, "job.yml")):
            return f" Rename {name!r}."
    if below := [repr(str(path)) for path in _jobs_below(folder)]:
        return f" Did you mean {below[0]}?" if len(below) == 1 else f" Did you mean one of {listing(below, 5)}?"
    if above := _job_above(folder):
        return above
    if any(folder.glob(f"*/{_CONFIGS}")):
        return " An NVFlare job needs a meta.json beside its apps."
    if any(folder.glob(_CONFIGS)):
        meta = f'{{"deploy_map": {{"{folder.resolve().name}": ["@ALL"]}}}}'
        return f" It is an NVFlare app. Put a meta.json with {meta} beside it, and give the folder that holds both."
    return ""


def _job_above(path: Path) -> str:
    for parent in path.resolve().parents[:MAX_LEVELS]:
        with suppress(OSError):
            if _is_job(parent, {entry.name for entry in parent.iterdir()}):
                shown = str(parent) if path.is_absolute() else os.path.relpath(parent)
                return f" It is part of a job. Did you mean {shown!r}?"
    return ""


def _jobs_below(folder: Path) -> Iterator[Path]:
    """The nearest come first. The search is bounded, since `folder` may be a home directory or a data set."""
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
    """Other tools write meta files too, so one counts only beside an app."""
    return JOB_FILE in names or (any(name in names for name in META_FILES) and any(directory.glob(f"*/{_CONFIGS}")))
