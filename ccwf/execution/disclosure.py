"""What a site says of an error to the server and to other sites."""

import errno
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import SHARED_BY_RULE, Error, SiteError, describe, first_of, outline, relative_to
from ..logs import log

MAX_ERROR = 4000  # characters
_NOT_IN_BUNDLE = "If what is missing is in the job's folder, it was left out of the bundle: 'ccwf check' says why."
_READ_ONLY = "It wrote to a place that is read-only. A job's own files belong in ctx.workdir."


@dataclass(frozen=True, kw_only=True)
class Disclosure:
    """The one place where an error of a job's processes becomes text that may leave the site. The log gets it all."""

    share_logs: bool = False
    """The site's rule. Without it only an error's `outline` leaves."""
    job: str = ""
    data: str | None = None
    """The site's data path, under which a file may be named for a patient."""
    deployed: bool = False
    """A simulation knows what its bundle left out. A deployed site does not, and can only point to the chance."""
    state: str | None = None
    """A deployed site's kit or state folder. Its files are named by their place within it."""

    def put_in_words(self, error: BaseException, folder: Path | None = None) -> str:
        """Log the error, and return what may be said of it elsewhere. `folder` holds the job's code."""
        whole = describe(error, folder)
        log.error("%s", whole, exc_info=None if isinstance(error, Error) else error)
        text = whole if self.share_logs else self.without_paths(outline(error, folder))
        sentences = []
        if self.deployed and _may_miss_code(error, folder):
            sentences.append(_NOT_IN_BUNDLE)
        if isinstance(cause := first_of(error), OSError) and cause.errno == errno.EROFS:
            sentences.append(_READ_ONLY)
        if text != whole:
            in_kit = f"jobs/{self.job}/log.jsonl of its kit or state folder"
            place = in_kit if self.deployed else "its log.jsonl in the workspace"
            sentences.append(f"The full text stays at the site, in {place}.")
        elif self.deployed and self.share_logs and text != outline(error, folder):
            sentences.append(SHARED_BY_RULE)  # so that the server keeps the text out of its own log
        if len(text) > MAX_ERROR:
            text = f"{text[: MAX_ERROR - 200]} ... {text[-195:]}"
        if sentences:
            text = " ".join([f"{text.removesuffix('.')}.", *sentences])
        return text.encode(errors="replace").decode()

    def without_paths(self, text: str) -> str:
        """One of the engine's messages, with `{data}/...` for a path in the site's data, and none to its kit."""
        if self.share_logs:
            return text
        if self.data:
            below = r"/.*?\.\w+|/\S*"  # up to a file's extension, since its name may hold spaces
            pattern = rf"(?<![\w/]){re.escape(str(Path(self.data)))}(?:({below})|\b)"
            text = re.sub(pattern, lambda found: "{data}/..." if found[1] else "{data}", text)
        return relative_to([Path(self.state)], text) if self.state else text


def _may_miss_code(error: BaseException, folder: Path | None) -> bool:
    """Whether the error is about a module or a file that the job's code may have expected beside it."""
    error = first_of(error)
    if isinstance(error, FileNotFoundError):
        name = error.filename  # some libraries give none
        return folder is None or not isinstance(name, str | Path) or (folder / name).is_relative_to(folder)
    if isinstance(error, Error) and not isinstance(error, SiteError):  # about a command, or about loading the job
        return bool(re.search(r"\b(Import|ModuleNotFound|FileNotFound)Error\b", outline(error)))
    return isinstance(error, ImportError)
