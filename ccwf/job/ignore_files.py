"""The patterns of a .gitignore or a .ccwfignore."""

import re
import unicodedata
from pathlib import Path

from ..config.text_file import read_text
from ..errors import ConfigError, escaped


class Patterns:
    """Lines in the syntax of .gitignore. Paths are relative to their directory, and a directory's ends in a slash."""

    def __init__(self, lines: list[str]) -> None:
        from pathspec import GitIgnoreSpec  # late, as most jobs have no such file

        self.lines = [unicodedata.normalize("NFC", line) for line in lines]
        self._files = GitIgnoreSpec.from_lines(self.lines)
        # Asked about "data/", pathspec takes it for something within data. So directories get rules of their own.
        self._directories = GitIgnoreSpec.from_lines(re.sub(r"/\s*$", "", line) for line in self.lines)

    @classmethod
    def read(cls, path: Path) -> "Patterns":
        try:
            return cls(read_text(path).split("\n"))
        except (ValueError, re.error) as error:
            raise ConfigError(escaped(f"{path}: {error}.")) from None

    def lists(self, name: str) -> bool | None:
        """Whether the path is ignored: False if the last matching pattern starts with `!`, and None if none matches."""
        spec = self._directories if name.endswith("/") else self._files
        return spec.check_file(unicodedata.normalize("NFC", name.removesuffix("/"))).include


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
