"""The patterns of a .gitignore or a .ccwfignore."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...config.text_file import read_text
from ...errors import ConfigError, escaped

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


class Patterns:
    """Lines in the syntax of .gitignore. Paths are relative to their directory, and a directory's ends in a slash.

    pathspec does the matching. A usual .gitignore has a hundred lines about files that the job does not have, and
    compiling them would slow `ccwf check` by a tenth. So pathspec is given only the lines that could match a path.
    """

    def __init__(self, lines: list[str], source: str = "") -> None:
        self.lines = [unicodedata.normalize("NFC", line) for line in lines]
        self._source = source
        self._words = [(line, _needed_word(line)) for line in self.lines if line and not line.startswith("#")]

    @classmethod
    def read(cls, path: Path) -> "Patterns":
        return cls(read_text(path).split("\n"), str(path))

    def check(self) -> None:
        """Raise a ConfigError if any line is not valid. `lists` does so only for a line that could match."""
        _compiled(tuple(self.lines), self._source, for_directories=False)
        _compiled(tuple(self.lines), self._source, for_directories=True)

    def lists(self, name: str) -> bool | None:
        """Whether the path is ignored: False if the last matching pattern starts with `!`, and None if none matches."""
        path = unicodedata.normalize("NFC", name.removesuffix("/"))
        lines = tuple(line for line, word in self._words if word in path)
        if not lines:
            return None
        return _compiled(lines, self._source, for_directories=name.endswith("/")).check_file(path).include


class GitIgnore(NamedTuple):
    """A .gitignore as it applies below one directory of a job, which may be reached by a link."""

    patterns: Patterns
    prefix: str
    """That directory's path within the job folder."""
    own_prefix: str = ""
    """Its path from the directory of the .gitignore. Both are empty or end in a slash."""

    def lists(self, name: str) -> bool | None:
        """As `Patterns.lists`, for a path within the job folder."""
        return self.patterns.lists(self.own_prefix + name.removeprefix(self.prefix))


def git_ignores_above(target: Path, tree: Path, name: str) -> tuple[GitIgnore, ...]:
    """Each .gitignore of a git working tree above `target`, innermost first. The job knows `target` as `name`."""
    ending = "/" if name.endswith("/") else ""
    return tuple(
        GitIgnore(Patterns.read(parent / ".gitignore"), name, target.relative_to(parent).as_posix() + ending)
        for parent in target.parents
        if parent.is_relative_to(tree) and (parent / ".gitignore").is_file()
    )


def is_git_ignored(name: str, git_ignores: Iterable[GitIgnore]) -> bool:
    """Whether the innermost .gitignore with a matching line ignores the path."""
    verdicts = (git_ignore.lists(name) for git_ignore in git_ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


class Inclusion:
    """One `!pattern` of .ccwfignore, which lets in what would be left out or refused."""

    def __init__(self, pattern: str) -> None:
        self._parts = pattern.strip().strip("/").split("/")
        self._whole = _one_pattern(pattern)
        self._last_part = _one_pattern(self._parts[-1])

    def matches(self, name: str) -> bool:
        """Whether the pattern matches the path, or a directory above it."""
        return bool(self._whole.lists(name))

    def names(self, name: str, by_wildcard: bool) -> bool:
        """Whether the pattern matches the path itself. A mere `*` at its end counts only with `by_wildcard`."""
        if not by_wildcard and _is_wildcard(self._parts[-1]):
            return False
        return self.matches(name) and bool(self._last_part.lists(Path(name).name))

    def leads_through(self, directory: str) -> bool:
        """Whether the pattern names something within the directory, as `data/codes.csv` does for `data/`."""
        depth = directory.count("/")
        way = self._parts[:depth]
        if len(self._parts) <= depth or "**" in way or _is_wildcard(way[-1]):
            return False
        return bool(Patterns(["/" + "/".join(way)]).lists(directory))


def inclusions(patterns: Patterns) -> list[Inclusion]:
    """The `!patterns` among the lines, but for `!*/`, which only keeps an earlier `*` from hiding directories."""
    negated = [line[1:] for line in patterns.lines if line.startswith("!")]
    return [Inclusion(pattern) for pattern in negated if not re.fullmatch(r"[*/]*/\s*|\s*", pattern)]


def line_that_includes(name: str) -> str:
    """The line of .ccwfignore that lets in just this file."""
    return "!" + re.sub(r"([*?[])", r"\\\1", name)


def _one_pattern(pattern: str) -> Patterns:
    return Patterns(["\\" + pattern if pattern.startswith(("!", "#")) else pattern])


def _is_wildcard(part: str) -> bool:
    return not part.strip("*")


def _needed_word(line: str) -> str:
    """The longest word that a path must contain to match the line. Words after a `[` are skipped, as choices."""
    return max(re.findall(r"\w+", line.partition("[")[0]), key=len, default="")


@functools.lru_cache(maxsize=1024)
def _compiled(lines: tuple[str, ...], source: str, *, for_directories: bool) -> "GitIgnoreSpec":
    """pathspec's matcher for the lines. `source` is their file, for the error if one is not valid."""
    from pathspec import GitIgnoreSpec  # late, as most jobs need no line matched

    if for_directories:  # asked about "data/", pathspec takes it for something within data, so it is asked about "data"
        lines = tuple(re.sub(r"/\s*$", "", line) for line in lines)
    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error) as error:
        raise ConfigError(escaped(f"{source}: {error}.")) from None
