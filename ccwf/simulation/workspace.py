"""The directory of a simulation. Only one that carries the marker is ever cleared, and only of what a run wrote."""

import fcntl
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import ConfigError, too_new
from ..job.folder import WORKSPACE_MARKER

FORMAT = 1
_MARKER_TEXT = f"ccwf workspace, format {FORMAT}\n"
_WRITTEN = ("result.json", "report.html", "cross_site_val", "server", "sites")


@contextmanager
def open_workspace(directory: Path, inputs: Iterable[Path], keep: bool = False) -> Iterator[None]:
    """Lock `directory` and clear it of the run before, unless that would take any of `inputs` with it."""
    marker = directory / WORKSPACE_MARKER
    try:
        if directory.exists() and not directory.is_dir():
            raise ConfigError(f"the workspace {directory} is a file. Name a new or empty directory with -w.")
        if directory.exists() and not marker.is_file() and any(p.name != ".DS_Store" for p in directory.iterdir()):
            raise ConfigError(f"{directory} is not empty and not a ccwf workspace. Name another directory with -w.")
        if keep and not marker.is_file():
            raise ConfigError(f"{directory} holds no run to resume. Leave out --resume, or name its workspace with -w.")
        found = re.search(rb"format (\d{1,9})", marker.read_bytes()) if marker.is_file() else None
        if found and (version := int(found[1])) > FORMAT:
            raise ConfigError(too_new(directory, version, FORMAT))
        for path in inputs:
            if any(path.resolve().is_relative_to(directory.resolve() / name) for name in _WRITTEN):
                raise ConfigError(f"{path} would be deleted with the last run in {directory}. Copy it out first.")
        directory.mkdir(parents=True, exist_ok=True)
        lock = marker.open("a")
    except OSError as error:
        raise ConfigError(f"cannot use {directory} as the workspace: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            marker.write_text(_MARKER_TEXT)
            for path in (directory / name for name in _WRITTEN if not keep):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        except BlockingIOError:
            raise ConfigError(f"another simulation is running in {directory}. Name another one with -w.") from None
        except OSError as error:
            raise ConfigError(f"cannot clear the workspace {directory}: {error}.") from None
        yield
