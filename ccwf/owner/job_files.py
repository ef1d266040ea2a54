"""A job's files as text for its owner. Whatever cannot be shown as it will run is pointed out."""

import difflib
import hashlib
import io
import re
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ..errors import escaped
from ..job.files.bundle import files_of

MAX_COMPARED_LINES = 5000  # of one file, since the time to compare them grows with the square of their number
_LINE_END = re.compile(r"\r\n|\r|\n")  # as Python has them: a lone \r ends a comment too
_RUNNABLE = (".pyc", ".pyo", ".so", ".pyd", ".dylib", ".zip", ".whl", ".egg", ".pkl", ".pickle", ".joblib")


@dataclass(frozen=True)
class JobFile:
    """One file of a job's bundle."""

    name: str
    executable: bool
    contents: memoryview

    @cached_property
    def text(self) -> str | None:
        """None for a binary file."""
        try:
            text = str(self.contents, "utf-8")
        except UnicodeDecodeError:
            return None
        return None if "\0" in text else text

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.contents).hexdigest()

    @property
    def caution(self) -> str | None:
        """Why reading the file here may not tell what it does."""
        if self.text is None:
            if self.name.lower().endswith((".pyc", ".pyo")):
                return "is compiled Python, which cannot be shown and may run in place of a source file"
            if self.executable or self.name.lower().endswith((*_RUNNABLE, ".py")):
                return "may be run or imported, and is no text that can be shown"
            return "is binary, and cannot be shown"
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(_LINE_END.sub("\n", self.text).encode()).readline)
        except SyntaxError:  # the Python that runs the job may know more encodings than this one
            return "declares an unknown encoding, so Python may find other code in it than is shown"
        if encoding.lower().replace("-", "").replace("_", "") not in ("utf8", "utf8sig"):
            return f"declares the encoding {encoding}, so Python may find other code in it than is shown"
        return None

    def lines(self) -> list[str]:
        """Its lines, each safe for a terminal. A binary file has none."""
        lines = _LINE_END.split(self.text or "")
        return [escaped(line.expandtabs(8)) for line in (lines if lines[-1] else lines[:-1])]

    def differs_from(self, other: "JobFile") -> bool:
        return self.executable != other.executable or self.contents != other.contents


def files_in(bundle: bytes) -> dict[str, JobFile]:
    return {name: JobFile(name, executable, contents) for name, (executable, contents) in files_of(bundle).items()}


def numbered(file: JobFile) -> Iterator[str]:
    """The file under its name. Each line begins with its number, so that none can pass for the console's own."""
    yield f"==> {escaped(file.name)}" + (f" ({file.caution})" if file.caution else "")
    if file.text is None:
        yield f"{len(file.contents):,} bytes, SHA-256 {file.sha256}"
    for number, line in enumerate(file.lines(), 1):
        yield f"{number:>5} | {line}".rstrip()


def changes(old: Mapping[str, JobFile], new: Mapping[str, JobFile]) -> dict[str, str]:
    """The files that are "added", "removed" or "changed", by name."""
    found = dict.fromkeys(old.keys() - new.keys(), "removed")
    for name, file in new.items():
        if name not in old:
            found[name] = "added"
        elif file.differs_from(old[name]):
            found[name] = "changed"
    return dict(sorted(found.items()))


def differences(old: Mapping[str, JobFile], new: Mapping[str, JobFile]) -> Iterator[str]:
    """The lines of a unified diff of all files, safe for a terminal."""
    for name, change in changes(old, new).items():
        yield f"==> {escaped(name)} ({change})"
        if name in new:
            yield from _file_differences(old.get(name), new[name])


def _file_differences(old: JobFile | None, new: JobFile) -> Iterator[str]:
    if old is not None and old.executable != new.executable:
        yield "It is executable now." if new.executable else "It is no longer executable."
        if old.contents == new.contents:
            return
    if new.caution:
        yield f"It {new.caution}."
    if new.text is None:
        return
    before = old.lines() if old else []
    after = new.lines()
    if before and before == after:
        yield "It differs in what looks alike here, such as tabs and spaces, or the ends of its lines."
    elif before and max(len(before), len(after)) > MAX_COMPARED_LINES:
        yield f"It has more than {MAX_COMPARED_LINES:,} lines, which are not compared. Read all of it."
    else:
        yield from list(difflib.unified_diff(before, after, lineterm=""))[2:]  # less the two lines of names
