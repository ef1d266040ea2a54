"""The exception tree, and how a failure is put into words.

An error's text may quote a site's data. So there are two wordings: `describe` for the site's own log, and `outline` for
everyone else. The outline keeps only text that the engine itself wrote, which is called shareable.
"""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import TypeVar

E = TypeVar("E", bound=BaseException)
_SHAREABLE = "_ccwf_shareable"  # the attribute of an exception that holds what may leave a site
SHARED_BY_RULE = "The site shares this text by its policy (share_logs)."
"""The end of a deployed site's words for an error, if they are more than its outline."""
NO_DEBUGGER = (
    "the code stopped at a breakpoint, and no debugger can reach its process. Remove the breakpoint, or use "
    "'ccwf simulate --debug' (debug=True in Python), which runs a job's functions and workflows, though not scripts"
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_DISK_ERRORS = (*_NO_ROOM, errno.EIO, errno.ESTALE)


class Error(Exception):
    """The base of all that ccwf raises on purpose. Its text is written for the user."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # What may leave a site is settled now, since the job's code can catch the error and add to its text.
        if _is_made_by_engine(self):
            shareable(self, _without_cause(str(self), sys.exception()))


class ConfigError(Error):
    """The job, or the way it was started, is wrong. `faults` lists all that was found, a line each."""

    faults: tuple[str, ...]

    def __init__(self, *faults: str) -> None:
        self.faults = faults
        super().__init__(*faults)

    def __str__(self) -> str:
        return "\n".join(self.faults)


class NotAuthorized(Error):
    """The admin's role, or a site's policy, does not allow the request."""


class JobNotFound(Error):
    """No job has that id, or more than one begins with it."""


class JobStateError(Error):
    """The request does not fit the job's status, such as deleting one that runs."""


class Unreachable(Error, ConnectionError):
    """The server, or a site that the request needs, is not connected."""


class Timeout(Error, TimeoutError):
    """The job did not finish within the time given. It goes on."""


class SiteError(Error):
    """A failure that is one site's doing, wherever it was noticed."""

    def __init__(self, site: str, message: str) -> None:
        super().__init__(message)
        self.site = site


class TaskError(SiteError):
    """A task of the job's code has failed. `by_disk` says that the site's disk was the cause."""

    def __init__(self, site: str, message: str, *, by_disk: bool = False) -> None:
        super().__init__(site, message)
        self.by_disk = by_disk


class TaskLost(SiteError):
    """A task has no outcome, because the workers that were given it died or hung."""


class DiskFault(Error):
    """One of the engine's own files at this machine cannot be written or read, or is damaged."""


class ProtocolError(Error):
    """A peer sent something malformed or forged. It is dropped, and the receiver goes on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to a complaint about `word`, or nothing if no known name is near."""
    import difflib

    if len(word) > 255:  # it is no name, and a comparison's cost grows with the square of its length
        return ""
    folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def listing(names: Sequence[str], limit: int = 10) -> str:
    """Join `names` with commas, and only count those beyond `limit`."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def escaped(text: str) -> str:
    """Return `text` on one line, with nothing in it that could drive a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def relative_to(folders: Iterable[Path], text: str) -> str:
    """Return `text` with each path below one of the `folders` made relative, so that it does not say where they are."""
    for folder in sorted(map(str, folders), key=len, reverse=True):  # one may lie within another
        text = re.sub(rf"(?<![\w/.]){re.escape(folder)}/", "", text)
    return text


def first_of(error: BaseException) -> BaseException:
    """Return the first exception within a group, or else `error` itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def is_disk_full(error: BaseException) -> bool:
    """Whether a full disk or a quota led to the error. Unlike a disk's other faults, that may pass."""
    return any(isinstance(cause, OSError) and cause.errno in _NO_ROOM for cause in _with_causes(error))


def is_disk_fault(error: BaseException, *, of_jobs_code: bool = False) -> bool:
    """Whether a full or failing disk led to the error.

    A read-only file system counts for the engine, which writes only where it may, and not for the job's code.
    """
    numbers = _DISK_ERRORS if of_jobs_code else (*_DISK_ERRORS, errno.EROFS)
    for cause in _with_causes(first_of(error)):
        if isinstance(cause, TaskError):
            return cause.by_disk
        if (isinstance(cause, DiskFault) and not of_jobs_code) or (
            isinstance(cause, OSError) and cause.errno in numbers
        ):
            return True
    return False


def is_machine_fault(error: BaseException) -> bool:
    """Whether the machine caused an error in the engine, so that another site would not have met it."""
    return isinstance(first_of(error), TaskLost | MemoryError) or is_disk_fault(error)


def describe(error: BaseException, folder: Path | None = None) -> str:
    """Return the type and text of an exception, and the innermost line of the job's `folder` that it passed."""
    import traceback

    place = _place(error, folder)
    error = first_of(error)
    if isinstance(error, Error):
        text = str(error)
    elif isinstance(error, SystemExit):
        text = f"SystemExit: the code called sys.exit({error.code!r})"
    elif _is_from_debugger(error):
        text = NO_DEBUGGER
    else:
        text = traceback.format_exception_only(error)[-1].strip() if _is_odd(error) else _type_and_text(error)
    return text + place


def outline(error: BaseException, folder: Path | None = None) -> str:
    """Describe an exception without what may be a site's data. Unless its text is shareable, give its type."""
    place = _place(error, folder)
    error = first_of(error)
    text = _shareable_text(error)
    if _is_from_debugger(error):
        text = NO_DEBUGGER
    elif text is None:
        text = "SystemExit: the code called sys.exit" if isinstance(error, SystemExit) else _type_name(error)
    elif not isinstance(error, Error):
        text = f"{type(error).__name__}: {text}"
    return text + place


def shareable(error: E, text: str | None = None) -> E:
    """Say what of one of the engine's exceptions may leave a site: `text`, or else all that it says.

    An `Error` needs this only if it quotes a value, a key or a data path. `text` is then the message without them.
    """
    vars(error)[_SHAREABLE] = str(error) if text is None else text
    return error


def refuse_breakpoint(*arguments: object, **keywords: object) -> None:
    """What `breakpoint()` does in ccwf's child processes, which have no terminal."""
    raise Error(NO_DEBUGGER)


def _is_from_debugger(error: BaseException) -> bool:
    """Whether pdb has raised it, as it does when `pdb.set_trace()` finds no input to read."""
    return (type(error).__module__, type(error).__name__) == ("bdb", "BdbQuit")


def _shareable_text(error: BaseException) -> str | None:
    text: str | None = vars(error).get(_SHAREABLE)
    return text


def _type_name(error: BaseException) -> str:
    """Name the error's nearest class that source code defines. A class made at run time may be named for a value."""
    for kind in type(error).__mro__:
        is_nested = kind.__qualname__ != kind.__name__  # which takes a class statement
        if is_nested or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind:
            break
    return kind.__name__


def _is_made_by_engine(error: Error) -> bool:
    """Whether the code that is constructing `error` is ccwf's own. A job may raise the same classes."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is error:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("ccwf.")


def _without_cause(text: str, cause: BaseException | None) -> str:
    """Return `text` without its quotation of `cause`, the exception being handled, which may hold a site's data."""
    if cause is None or _is_odd(cause):
        return text
    quoted = str(cause)
    if not quoted or (" " not in quoted and f": {quoted}" not in text):  # one word may be there by chance
        return text
    if isinstance(cause, OSError) and isinstance(cause.errno, int):
        return text.replace(quoted, os.strerror(cause.errno))
    return text.replace(quoted, _shareable_text(cause) or _type_name(cause))


def _place(error: BaseException, folder: Path | None) -> str:
    """Say where the error was raised, such as " (task.py:41)": the innermost line in the job's `folder` that it passed.

    If it passed none, that is the innermost line of all, or nothing for one of the engine's own errors.
    """
    import traceback

    frames = traceback.walk_tb(first_of(error).__traceback__ or error.__traceback__)
    error = first_of(error)
    if isinstance(error, SiteError):  # its text already says where, at that site
        return ""
    places: list[tuple[Path, int | None]] = [(_file_of(frame), line) for frame, line in frames]
    if isinstance(error, SyntaxError) and str(error.filename).endswith(".py"):  # parsers of data raise it too
        places.append((Path(str(error.filename)), error.lineno))
    own = [(path.relative_to(folder), line) for path, line in places if folder and path.is_relative_to(folder)]
    if not own and not isinstance(error, Error):
        own = [(Path(path.name), line) for path, line in places]
    return f" ({own[-1][0]}:{own[-1][1]})" if own else ""


def _file_of(frame: FrameType) -> Path:
    """The file that a frame's code was read from. Under `--debug` the code is named after that file's original."""
    named = Path(frame.f_code.co_filename)
    read = frame.f_globals.get("__file__")
    return Path(read) if isinstance(read, str) and Path(read).name == named.name else named


def _is_odd(error: BaseException) -> bool:
    """Whether `str(error)` is unfit: it fails, or repeats the place as a SyntaxError's does."""
    try:
        str(error)
    except Exception:
        return True
    return isinstance(error, SyntaxError)


def _type_and_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def too_new(what: object, found: int, known: int) -> str:
    """Word the refusal of something that a later release has stored."""
    return f"{what} has format {found}, and this ccwf reads format {known}. Upgrade ccwf."
