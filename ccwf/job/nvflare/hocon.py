"""HOCON, and so JSON, becomes a tree. It reads nothing by itself: no file, no URL and no environment variable.

A value that holds `${path}` stays a JOINED node, so that an override can still reach it; see `substitutions`.
"""

import json
import re
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ...errors import ConfigError
from ..tree import Node
from ..yaml_reader import MAX_DEPTH

JOINED, MERGED, REFERENCE, SPACE = "joined", "merged", "reference", "space"
Keys = tuple[str, ...]
Include = Callable[[Node, Keys], Node]

_BLANK = r"(?:\s|(?:#|//).*)*+"
_QUOTED = r'"(?:[^"\\\n]|\\.)*+"'
_KEY_PART = rf'{_QUOTED}|(?:(?!//)[^\s"$.{{}}\[\]:=,+#])+(?: +\w+)*'
_BARE = r'(?:[^\s"{}\[\],#/$]|(?<=[:/])/|/(?!/)|\$(?!\{))+'  # '//' starts a comment, except in a URL


def parse_hocon(text: str, source: str, include: Include, within: Keys = ()) -> Node:
    """`include` is given a file's name and the keys that it is included under. Raises a ConfigError."""
    parser = _Parser(text, source, include)
    parser.take(_BLANK)
    root = parser.mapping(within, r"\}" if parser.take(r"\{") else r"\Z")
    if not parser.take(rf"{_BLANK}\Z"):
        parser.refuse("the end of the file")
    return root


def merge(old: Node | None, new: Node) -> Node:
    """What a key that is given twice stands for: mappings merge, and otherwise the later value wins."""
    if old is None:
        return new
    if isinstance(old.value, dict) and isinstance(new.value, dict):
        entries = {key: merge(old.value.get(key), entry) for key, entry in new.value.items()}
        return Node(old.value | entries, old.source, old.line)
    if new.tag in (JOINED, MERGED) or (old.tag in (JOINED, MERGED) and isinstance(new.value, dict)):
        return Node([old, new], new.source, new.line, MERGED)
    return new


class _Parser:
    def __init__(self, text: str, source: str, include: Include) -> None:
        self.text, self.source, self.include, self.at = text, source, include, 0
        self.starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self.text, self.at):
            self.at = match.end()
        return match

    def node(self, value: str | list[Node] | dict[str, Node], tag: str = "") -> Node:
        return Node(value, self.source, bisect(self.starts, self.at), tag)

    def refuse(self, expected: str) -> NoReturn:
        self.take(r"[ \t]*")
        rest = self.text[self.at :].partition("\n")[0][:40]
        found = repr(rest) if rest else "the end of the line" if self.text[self.at :] else "the end of the file"
        raise ConfigError(self.node("").says(f"this is not valid HOCON: expected {expected}, not {found}."))

    def ends(self, closer: str) -> bool:
        self.take(rf"(?:{_BLANK},)*{_BLANK}")
        return self.take(closer) is not None

    def mapping(self, keys: Keys, closer: str) -> Node:
        result = self.node({})
        while not self.ends(closer):
            included = self.take(r'include\s+(?=["a-z])')
            result = merge(result, self.include(self.file_name(), keys) if included else self.field(keys))
        return result

    def file_name(self) -> Node:
        if not (name := self.take(rf"(?:required\(\s*)?(?:file\(\s*)?({_QUOTED})(?:\s*\))*")):
            raise ConfigError(self.node("").says('only a file of the job folder can be included: include "a.conf".'))
        return self.node(self.unquote(name[1]))

    def field(self, keys: Keys) -> Node:
        place, names = self.node(""), list[str]()
        while not names or self.take(r"\."):
            names.append(self.unquote((self.take(_KEY_PART) or self.refuse("a key or a closing brace"))[0]))
        sign = self.take(rf"{_BLANK}(\+=|[:=]|(?=\{{))") or self.refuse(f"'=' after {names[-1]!r}")
        self.take(_BLANK)
        value = self.value((*keys, *names))
        if sign[1] == "+=":
            value = self.node([self.node(f"?{'.'.join((*keys, *names))}", REFERENCE), self.node([value])], JOINED)
        for name in reversed(names):
            value = Node({name: Node(value.value, place.source, place.line, value.tag)}, place.source, place.line)
        return value

    def value(self, keys: Keys) -> Node:
        if len(keys) > MAX_DEPTH:
            raise ConfigError(self.node("").says(f"values are nested more than {MAX_DEPTH} deep."))
        parts: list[Node] = []
        while part := self.part(keys, parts):
            parts.append(part)
        if parts and parts[-1].tag == SPACE:
            parts.pop()
        if not parts:
            self.refuse("a value")
        plain = len(parts) == 1 and parts[0].tag != REFERENCE
        return parts[0] if plain else Node(parts, self.source, parts[0].line, JOINED)

    def part(self, keys: Keys, before: list[Node]) -> Node | None:
        # Within a list, `{...} {...}` on one line is two items for NVFlare.
        if keys[-1:] == ("[]",) and before and isinstance(before[0].value, dict):
            return None
        if self.take(r"\{"):
            return self.mapping(keys, r"\}")
        if self.take(r"\["):
            items: list[Node] = []
            node = self.node(items)
            while not self.ends(r"\]"):
                items.append(self.value((*keys, "[]")))
            return node
        if match := self.take(r'"""([\s\S]*?"*)"""'):
            return self.node(match[1], "str")
        if match := self.take(_QUOTED):
            return self.node(self.unquote(match[0]), "str")
        if match := self.take(r"\$\{(\??[^{}\n]+)\}"):
            return self.node(match[1].strip(), REFERENCE)
        if match := self.take(r"[^\S\n]+"):
            return self.node(match[0], SPACE)
        return self.node(match[0]) if (match := self.take(_BARE)) else None

    @staticmethod
    def unquote(text: str) -> str:
        if text.startswith('"'):
            with suppress(ValueError):
                return str(json.loads(text, strict=False))
            return text[1:-1].replace("\\\\", "\\").replace('\\"', '"')  # such as a regular expression's "\."
        return text
