"""Errors about files that were left out of the bundle: foreseeing them, and adding to each why the file stayed."""

import glob
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from ...config.text_file import read_text
from ...errors import ConfigError, escaped
from ..integration import foreign_job_files
from ..load import load_job
from .bundle import Bundle, extract_bundle
from .folder import LITTER, Selection, configuration_files

MAX_NOTES = 3
_MISSING = re.compile(r"NotFoundError|ImportError|[Nn]o such file|No module|not exist|not found|has no |nor installed")


def with_notes(message: str, selection: Selection) -> str:
    """An error's text, and for each missing file or module that it names and that was left out, why it was."""
    if not _MISSING.search(message):
        return message
    names = list(dict.fromkeys(_left_out_among(_paths_in(message), selection)))
    notes = [escaped(selection.note_on(name)) for name in names[:MAX_NOTES]]
    return " ".join([message.removesuffix(".") + ".", *notes]) if notes else message


def check_nothing_needed_is_left_out(selection: Selection, bundle: Bundle, overrides: Mapping[str, str]) -> None:
    """Read the job from its bundle, as a site will, if its configuration mentions anything that was left out."""
    folder = selection.folder
    texts = [*(read_text(folder / name) for name in configuration_files(folder)), *overrides.values()]
    words = set(re.findall(r"\w+", " ".join(texts)))
    names = (PurePosixPath(name).name for name, reason in selection.left_out.items() if reason != LITTER)
    # Scripts and their modules are found in custom/ even if the configuration never mentions that directory.
    if not any(words.intersection(re.findall(r"\w+", name)) or name == "custom" for name in names):
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="ccwf-") as scratch:
        copy = Path(scratch).resolve() / folder.name
        extract_bundle(bundle.data, copy)
        try:
            load_job(copy, overrides)
        except ConfigError as error:
            faults = [fault.replace(str(copy), str(folder)) for fault in error.faults]
            noted = [with_notes(fault, selection) for fault in faults]
            if noted == faults:
                noted.append(escaped(f"{folder}: the job needs a file that was left out of the bundle."))
            raise ConfigError(*noted) from None


def _paths_in(message: str) -> Iterator[str]:
    """Every relative path that the message may mean, also as the name of a module."""
    quoted = re.findall(r"""(?<!\w)['"](.{1,600}?)['"](?!\w)""", message)
    words = (word.rstrip(".,:;") for word in message.split())
    for text in (*quoted, *(word for word in words if "." in word or "/" in word)):
        yield text.rpartition("/code/")[2] if text.startswith("/") else text  # as a site unpacks it
        if all(part.isidentifier() for part in text.split(".")):
            yield text.replace(".", "/") + ".py"
            yield text.replace(".", "/")
    for name, package in re.findall(r"cannot import name '(\w+)' from '([\w.]+)'", message):
        yield f"{package.replace('.', '/')}/{name}.py"


def _left_out_among(paths: Iterator[str], selection: Selection) -> Iterator[str]:
    """A path may start from the job folder, from any directory with code, or from one that its integration names."""
    starts = {"", *(posixpath.dirname(name) for name in selection.files if name.endswith(".py"))}
    folder = selection.folder
    if integration := foreign_job_files().get(configuration_files(folder)[0]):
        starts |= {directory.relative_to(folder).as_posix() for directory in integration.base_directories(folder)}
    for path in dict.fromkeys(paths):
        for start in sorted(starts):
            name = posixpath.normpath(posixpath.join(start, path))
            if not name.startswith(("/", "../")) and name.isprintable():
                pattern = glob.escape(name).replace("{site}", "?*")
                found = glob.glob(pattern, root_dir=folder)  # noqa: PTH207 (Path.glob raises for odd names)
                yield from (match for match in sorted(found) if selection.why_left_out(match))
