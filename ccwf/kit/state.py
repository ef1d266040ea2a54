"""The folder in which a daemon keeps all that it writes: its kit, or the one that `state:` names.

A daemon that starts on the wrong folder has forgotten its jobs, and a site also which of them it must never run again.
So whatever looks like the wrong folder is refused.
"""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from ..errors import ConfigError
from .files import LOCK, KitDocument, load, locked, reading, store
from .kit import Kit

STATE_FOLDERS = ("jobs", "sent", "decisions", "waiting", "bundles", "budget")
STATE_FILES = ("jobs.db", "jobs.db-wal", "jobs.db-shm", "jobs.db.lost")
MARKER = "state.json"
# What a folder may hold before a daemon has marked it. The owner's console may have been opened first.
_MAY_BE_THERE = {*STATE_FOLDERS, *STATE_FILES, LOCK, "console_history", "lost+found"}


class StateMarker(KitDocument, frozen=True):
    """The contents of state.json, which says whose state a folder outside a kit holds."""

    project: str
    name: str


def state_folder(kit: Kit, setting: str | None) -> Path:
    """Return the state folder for that value of `state:`. Raises a ConfigError if it is unfit. Writes nothing."""
    if setting is None or (folder := Path(setting).resolve()) == kit.directory:
        return kit.directory
    if folder.is_relative_to(kit.directory):
        raise ConfigError(f"state: {folder} is within the kit. Name a folder outside it, or leave `state` out.")
    if left := [name for name in (*STATE_FOLDERS, *STATE_FILES) if (kit.directory / name).exists()]:
        raise ConfigError(
            f"state: the kit still holds {', '.join(left)}, which would be forgotten. "
            f"Stop the daemon, and move {'that' if len(left) == 1 else 'them'} from {kit.directory} to {folder}."
        )
    with reading(folder, "It is the `state` folder: create it for the daemon's user, or mount its volume."):
        names = {path.name for path in folder.iterdir()}
    if MARKER in names:
        _check_marker(kit, folder)
    elif others := sorted(name for name in names - _MAY_BE_THERE if not name.startswith(".")):
        raise ConfigError(
            f"state: {folder} holds other files, such as {others[0]!r}. "
            "Name a folder of the daemon's own, since it closes that to all other users."
        )
    return folder


def lock_state(kit: Kit, folder: Path) -> AbstractContextManager[None]:
    """Mark the folder as this participant's, and keep a second daemon from running on it."""
    if folder != kit.directory:
        store(folder / MARKER, StateMarker(kit.project, kit.identity.name))
    elif not os.access(folder, os.W_OK):
        raise ConfigError(
            f"cannot write to {folder}. Run as the user who owns it. "
            "If the kit is meant to be read-only, name a folder for what the daemon writes as `state` in settings.yaml."
        )
    return locked(folder, f"another daemon is already running on {folder}. Stop it first.")


def _check_marker(kit: Kit, folder: Path) -> None:
    marker = load(folder / MARKER, StateMarker, f"Remove it if the folder is {kit.identity.name}'s.")
    if (marker.project, marker.name) != (kit.project, kit.identity.name):
        raise ConfigError(
            f"state: {folder} belongs to {marker.name} of the project {marker.project}. "
            "Give each daemon a folder of its own."
        )
