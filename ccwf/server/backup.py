"""`ccwf backup`: a copy of a kit as it was at one moment, made while its daemon runs."""

import errno
import os
import re
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import BinaryIO

from ..disk import put_in_place
from ..errors import ConfigError, Error, ProtocolError
from ..job_store.faults import require_intact
from ..job_store.migration import read_ledger
from ..job_store.opening import LOST, has_lost_store
from ..job_store.store import STORE
from ..kit.keys import KEYS
from ..kit.kit import KIT
from ..kit.roster import ROSTER
from ..kit.settings import SETTINGS, state_setting
from ..kit.state import STATE_FOLDERS
from ..logs import log
from ..storage.local_copies import SITES
from ..storage.model_copies import checkpoint_path
from ..storage.recovery_files import RECOVERY
from ..trust.credentials import SERVER

ATTEMPTS = 100  # to open a set of files before a running job has replaced one of them
_STORE_FILES = (STORE, f"{STORE}-wal", f"{STORE}-shm")
_JOURNAL_BYTE = 18  # in SQLite's header: 1 for a rollback journal, 2 for a write-ahead log

# An owner may have put these elsewhere, behind links. The backup must hold what they lead to.
_LINKS_TO_FOLLOW = (KIT, KEYS, ROSTER, SETTINGS, *STATE_FOLDERS)
_WRITTEN_BY_JOB = ("code", "work")
MAX_JOB_DEPTH = 64  # folders within one another in those
_FAULTS_OF_JOB_FILES = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


def back_up(kit: Path, target: Path) -> bool:
    """Write the folder `target`, whole or not at all, and return whether it is itself a kit that a daemon can run from.

    If the daemon keeps its state outside the kit, `target` holds the two folders `kit` and `state` instead.
    """
    state = kit
    try:
        _check(kit, target)
        state = _state_of(kit)
        if target.resolve().is_relative_to(state.resolve()):
            raise ConfigError(f"{target} is within the state, and would be lost with it. Name a folder elsewhere.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            copy = Path(scratch, "backup")
            copy.mkdir(0o700)
            if state == kit:
                _copy_state(kit, copy)
            else:
                _copy_folder(kit, copy / "kit", follow=_LINKS_TO_FOLLOW)
                _copy_state(state, copy / "state")
            put_in_place(copy, target)
    except OSError as error:
        raise Error(f"no backup was made: {error.filename or target}: {error.strerror}.") from None
    except (sqlite3.Error, ProtocolError) as error:
        raise Error(f"no backup was made: {state / STORE}: {error}.") from None
    return state == kit


def discard_stale_log(state: Path) -> None:
    """Remove the write-ahead log of the store that a backup has replaced, which SQLite would apply to the backup.

    A backup's store is marked as having no such log until a server opens it, so any log beside it is another's.
    """
    with suppress(FileNotFoundError), (state / STORE).open("rb") as store:
        store.seek(_JOURNAL_BYTE)
        if store.read(1) == b"\1":
            for name in _STORE_FILES[1:]:
                (state / name).unlink(missing_ok=True)


def _check(kit: Path, target: Path) -> None:
    if not (kit / KIT).is_file():
        raise ConfigError(f"{kit} is not a kit: it has no {KIT}.")
    if target.resolve().is_relative_to(kit.resolve()):
        raise ConfigError(f"{target} is within the kit, and would be lost with it. Name a folder elsewhere.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} exists. Name a new or empty folder, so that no earlier backup is lost.")


def _state_of(kit: Path) -> Path:
    """Return the daemon's state folder. The kit is not opened, so that an expired one can be backed up too."""
    setting = state_setting(kit)
    return kit if setting is None or Path(setting).samefile(kit) else Path(setting)


def _copy_state(state: Path, copy: Path) -> None:
    copy.mkdir(0o700, exist_ok=True)
    if has_lost_store(state):
        raise Error(f"no backup was made: {state / STORE} was lost, and {LOST} is still there. Restore it first.")
    if (state / STORE).exists():
        _copy_store(state, copy)
    _copy_folder(state, copy, leave_out=(*_STORE_FILES, "lost+found"), follow=_LINKS_TO_FOLLOW)


def _copy_store(state: Path, copy: Path) -> None:
    """Copy the job store, with the bundles and the server's own checkpoints that it names at that moment."""
    with closing(sqlite3.connect(f"{(state / STORE).resolve().as_uri()}?mode=ro", uri=True)) as live:
        for attempt in range(ATTEMPTS):
            live.execute("BEGIN")  # all that follows reads the store as it is now
            with ExitStack() as stack:
                names = _files_named_in(live, state)
                files = _open_all(state, names, stack)
                if len(files) == len(names) or attempt == ATTEMPTS - 1:  # else it is missing from the state as well
                    with closing(sqlite3.connect(copy / STORE)) as backup:
                        live.backup(backup)
                        require_intact(backup)  # or it might take the place of the last good one
                        backup.execute("PRAGMA journal_mode = DELETE")  # see discard_stale_log
                    shutil.copymode(state / STORE, copy / STORE)
                    for name, file in files.items():
                        _copy_file(file, copy / name)
                    return
            live.execute("ROLLBACK")


def _files_named_in(store: sqlite3.Connection, state: Path) -> list[str]:
    from ..tensors.snapshot_file import frozen_files

    names = [f"bundles/{bundle}" for (bundle,) in store.execute("SELECT DISTINCT bundle FROM jobs")]
    for job, stored in store.execute("SELECT id, ledger FROM jobs WHERE status NOT LIKE 'FINISHED:%'").fetchall():
        for checkpoint in read_ledger(stored).current():
            if SERVER in checkpoint.holders:
                path = checkpoint_path(Path("jobs", job), checkpoint)
                names.append(str(path))
                with suppress(Error):  # the checkpoint is gone, which the caller finds too, or is damaged
                    names += [str(path.with_name(part.name)) for part in frozen_files(state / path)]
    return list(dict.fromkeys(names))


def _copy_folder(source: Path, copy: Path, leave_out: tuple[str, ...] = (), follow: tuple[str, ...] = ()) -> None:
    """Copy what `copy` does not have yet. Sockets, pipes and files that are still being written are left out.

    A symbolic link is copied as a link, unless its name is in `follow`.
    """
    copy.mkdir(0o700, exist_ok=True)
    if source.name == RECOVERY:
        _copy_checkpoints(source, copy)
    for path in source.iterdir():
        if path.name in leave_out or _is_partial(path):
            continue
        if path.name in follow and path.is_symlink():
            path.stat()  # a broken link is a fault
        with suppress(FileNotFoundError):  # the daemon has removed it since
            mode = path.stat(follow_symlinks=path.name in follow).st_mode
            if stat.S_ISDIR(mode) and path.name in _WRITTEN_BY_JOB and source.parent.name in ("jobs", SITES):
                if left_out := sum(1 for _ in _copy_job_files(path, copy / path.name)):
                    log.warning("the backup lacks %d unreadable or too deeply nested entries of %s", left_out, path)
            elif stat.S_ISLNK(mode):
                (copy / path.name).symlink_to(path.readlink())
            elif stat.S_ISDIR(mode):
                _copy_folder(path, copy / path.name)
            elif stat.S_ISREG(mode) and not (copy / path.name).exists():
                with path.open("rb") as file:
                    _copy_file(file, copy / path.name)
    shutil.copystat(source, copy)


def _copy_job_files(source: Path, copy: Path, folder: int | None = None, depth: int = 0) -> Iterator[Path]:
    """Copy what a job's code has written, and yield what cannot be copied, so that no job stops a site's backups.

    `source` is relative to the open `folder`. The job may still run, and may swap a file or folder for a link to the
    kit, whose keys it would then find in a restored backup. So nothing is opened through a link.
    """
    try:
        mode = os.lstat(source, dir_fd=folder).st_mode
        if stat.S_ISLNK(mode):
            copy.symlink_to(os.readlink(source, dir_fd=folder))
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            return
        with ExitStack() as stack:
            descriptor = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            stack.callback(os.close, descriptor)
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISREG(mode):
                _copy_file(stack.enter_context(os.fdopen(descriptor, "rb", closefd=False)), copy)
            elif stat.S_ISDIR(mode) and depth <= MAX_JOB_DEPTH:
                copy.mkdir(0o700)
                for name in os.listdir(descriptor):  # noqa: PTH208 (Path takes no descriptor)
                    yield from _copy_job_files(Path(name), copy / name, descriptor, depth + 1)
            else:
                yield copy
    except FileNotFoundError:  # the job has removed it since
        pass
    except OSError as error:
        if error.errno not in _FAULTS_OF_JOB_FILES:  # such as a full disk
            raise
        yield copy


def _copy_checkpoints(source: Path, copy: Path) -> None:
    """Copy a set of checkpoints. All are opened first, so that they belong together however long the copying takes."""
    for _ in range(ATTEMPTS):
        with ExitStack() as stack:
            names = [path.name for path in source.iterdir() if _is_checkpoint(path)]
            files = _open_all(source, names, stack)
            if len(files) == len(names):
                for name, file in files.items():
                    _copy_file(file, copy / name)
                return
    raise Error(f"no backup was made: the files in {source} are replaced too quickly. Stop the daemon first.")


def _is_checkpoint(path: Path) -> bool:
    """Whether the file is a checkpoint, a snapshot of state, which is named in the same way, or a frozen part."""
    return re.fullmatch(r"[a-z]+-v\d+-r\d+|frozen-[0-9a-f]+", path.name) is not None


def _is_partial(path: Path) -> bool:
    return path.name.startswith(".") and path.suffix == ".partial"


def _open_all(folder: Path, names: list[str], stack: ExitStack) -> dict[str, BinaryIO]:
    """Open those of the files that exist. An open file stays readable when the daemon deletes it."""
    files: dict[str, BinaryIO] = {}
    for name in names:
        with suppress(FileNotFoundError):
            files[name] = stack.enter_context((folder / name).open("rb"))
    return files


def _copy_file(source: BinaryIO, path: Path) -> None:
    status = os.fstat(source.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        os.fsync(copy.fileno())
    path.chmod(status.st_mode & 0o777)  # never set-user-id, since the copy may be root's
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
