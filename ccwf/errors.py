"""The exception tree, and how a failure is put into words."""

from collections.abc import Iterable, Sequence
from pathlib import Path


class Error(Exception):
    """Anything that ccwf raises on purpose. Its text is written for the user."""


class ConfigError(Error):
    """The job, or the way it was started, is wrong. `faults` lists all that was found, a line each."""

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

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


class ProtocolError(Error):
    """A peer sent something malformed or forged. It is dropped, and the receiver goes on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a complaint about `word`, or nothing if no known name is near."""
    import difflib

    folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def listing(names: Sequence[str], limit: int = 10) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def escaped(text: str) -> str:
    """`text` on one line, with nothing in it that could drive a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe(error: BaseException, folder: Path | None = None) -> str:
    """The type and text of an exception, and the innermost line of the job's `folder` that it passed."""
    import traceback

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Error):
        text = str(error)
    elif isinstance(error, SystemExit):
        text = f"SystemExit: the code called sys.exit({error.code!r})"
    else:
        text = traceback.format_exception_only(error)[-1].strip() if _is_odd(error) else _type_and_text(error)
    places = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((Path(error.filename), error.lineno))
    if isinstance(error, SiteError):  # its text already says where, at that site
        return text
    own = [(path.relative_to(folder), line) for path, line in places if folder and path.is_relative_to(folder)]
    if not own and not isinstance(error, Error):
        own = [(Path(path.name), line) for path, line in places]
    return f"{text} ({own[-1][0]}:{own[-1][1]})" if own else text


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
    return f"{what} has format {found}, and this ccwf reads format {known}. Upgrade ccwf."
