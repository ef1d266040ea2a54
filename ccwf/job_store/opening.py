"""Opening a store that ought to be there, and noticing that it has been lost.

A server that has lost its store has forgotten its jobs, and which sites are disabled. It starts with a new one, so that
it can tell its admins, but takes no job: those would be lost in turn when a backup is restored.
"""

from collections.abc import Callable
from pathlib import Path

from ..disk import remove_tree
from ..errors import ConfigError, Error
from ..logs import log
from .store import STORE, Store, StoreError

LOST = f"{STORE}.lost"  # a folder, which is there for as long as the server takes no job
_BUNDLES = "bundles"
_OTHER_STATE = (_BUNDLES, "jobs")
_LOSS = (
    f"the server's {STORE} was found empty or missing, so it has forgotten its jobs and which sites are disabled, and "
    f"takes no new job. Stop it and restore a backup. Without one, disable those sites again, and then remove {LOST} "
    "from the server's kit or state folder."
)


def open_server_store(directory: Path, on_failure: Callable[[StoreError], None]) -> Store:
    """Open or make the server's store, and check all of it. Raises an Error that names it, if it is damaged."""

    def note_loss() -> None:
        if _has_had_store(directory):
            (directory / LOST).mkdir(exist_ok=True)

    try:
        _save_lone_log(directory)
        store = Store(directory / STORE, on_failure, before_making=note_loss)
        try:
            store.check()
            (directory / _BUNDLES).mkdir(exist_ok=True)  # which shows from now on that there was a store
            _tell_of_loss(store)
        except BaseException:
            store.close()
            raise
    except OSError as error:
        raise ConfigError(f"cannot write to {directory}: {error.strerror}.") from None
    return store


def has_lost_store(directory: Path) -> bool:
    """Whether the store is a new one in the place of a lost one, which the operator has yet to accept."""
    return (directory / LOST).exists()


def require_no_loss(directory: Path) -> None:
    if has_lost_store(directory):
        raise Error(_LOSS)


def open_workspace_store(directory: Path) -> Store | None:
    """Open the store in a simulation's `server/`, or return None if it never had one. Raises an Error if it is lost."""
    path = directory / STORE

    def refuse() -> None:
        raise ConfigError(
            f"{path} is empty or missing, and with it the run's history. Put a copy back, or run the job anew."
        )

    if _is_blank(path):
        if _has_had_store(directory):
            refuse()
        return None
    return Store(path, before_making=refuse)


def _has_had_store(directory: Path) -> bool:
    """An empty folder shows that only if the server has made it. An operator may prepare a link or a mount point."""
    if any(path.name != "lost+found" for name in _OTHER_STATE for path in (directory / name).glob("*")):
        return True
    bundles = directory / _BUNDLES
    return bundles.is_dir() and not bundles.is_symlink() and not bundles.is_mount()


def _is_blank(path: Path) -> bool:
    return not path.exists() or path.stat().st_size == 0


def _save_lone_log(directory: Path) -> None:
    """Move aside the write-ahead log of a store that is gone. SQLite would delete it, and it has the latest changes."""
    log_file = directory / f"{STORE}-wal"
    if _is_blank(directory / STORE) and not _is_blank(log_file):
        (directory / LOST).mkdir(exist_ok=True)
        log_file.replace(directory / LOST / log_file.name)


def _tell_of_loss(store: Store) -> None:
    lost = store.directory / LOST
    if not lost.exists():
        return
    if store.find(limit=1):  # a backup has been restored, since the new store takes no job
        remove_tree(lost)
        return
    log.error("%s That is %s.", _LOSS, lost)
    store.audit("server", "open the job store", STORE, "it was empty or missing, and a new one is begun")
