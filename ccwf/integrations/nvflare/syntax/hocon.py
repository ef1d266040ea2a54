"""HOCON and JSON become a tree. The parser reads nothing by itself: no file, no URL and no environment variable.

NVFlare reads HOCON with pyhocon, so where that departs from the specification, this follows pyhocon. Where pyhocon
garbles a value, the value is refused.

A value that holds `${path}` stays a JOINED node, so that an override can still reach it; see `substitutions`.
"""

import json
import math
import re
from bisect import bisect
from collections.abc import Callable
from typing import NoReturn

from ....config.tree import Findings, Node
from ....config.yaml_reader import MAX_DEPTH
from ....errors import ConfigError

# The tags of nodes that `substitutions` has yet to resolve.
JOINED = "joined"  # a list of parts that stand side by side, as in `${a} text`
MERGED = "merged"  # the earlier and the later value of a key that is given twice
REFERENCE = "reference"  # the path in `${path}`
SPACE = "space"  # the blank between two parts
Keys = tuple[str, ...]
Include = Callable[[Node, Keys], Node]

_BLANK = r"(?:\s|(?:#|//).*)*+"
_LINE_END = r"[^\S\n]*+(?:(?:#|//).*+)?\n"
_QUOTED = r'"(?:[^"\\\n]|\\.)*+"'
_KEY_PART = rf'{_QUOTED}|(?:(?!//)[^\s"$.{{}}\[\]:=,+#])+(?: +\w+)*'
_BARE = r'(?:[^\s"{}\[\],#$\\]|\\.|\$(?!\{))+'  # '//' starts a comment only where a word could start
_NUMBER = r"[+-]?(?:\d*\.\d+|\d+)(?:[eE][+-]?\d+)?(?=\s*\Z|[ \t]*(?:[$}\],#\n\r]|//))"
_KEYWORD = r"(?i:true|false|null)(?![A-Za-z0-9_$])"
_DURATION = (
    r"\d+ *(?:[num]?s|mo|[mhdwy]|(?:nano|micro|milli)(?:second)?s?|(?:second|minute|hour|day|week|month|year)s?)"
    r"(?![A-Za-z0-9])"
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in '\\=#!"'}}  # any other keeps its backslash


def parse_hocon(text: str, source: str, include: Include, findings: Findings, within: Keys = ()) -> Node:
    """The tree of a HOCON or JSON text. Raises a ConfigError if the text is not valid.

    `include` reads an included file. It is given the file's name and the keys that it is included under.
    """
    parser = (_JsonParser if source.endswith(".json") else _Parser)(text, source, include, findings)
    parser.take(_BLANK)
    root = parser.mapping(within, r"\}" if parser.take(r"\{") else r"\Z")
    if not parser.take(rf"{_BLANK}\Z"):
        parser.refuse("the end of the file")
    return root


def merge(old: Node | None, new: Node) -> Node:
    """What a key that is given twice stands for: mappings merge, and otherwise the later value wins.

    `old` is changed and returned if both are mappings, since a copy for each key would take quadratic time.
    """
    if old is None:
        return new
    if isinstance(old.value, dict) and isinstance(new.value, dict):
        for key, entry in new.value.items():
            old.value[key] = merge(old.value.get(key), entry)
        return old
    if new.tag in (JOINED, MERGED) or (old.tag in (JOINED, MERGED) and isinstance(new.value, dict)):
        return Node([old, new], new.source, new.line, MERGED)
    return new


class _Parser:
    """A parser that reads HOCON from left to right. `at` is its place in the text."""

    def __init__(self, text: str, source: str, include: Include, findings: Findings) -> None:
        self.text = text
        self.source = source
        self.include = include
        self.findings = findings
        self.at = 0
        self.starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def take(self, pattern: str) -> re.Match[str] | None:
        """Match the pattern at the current place, and move past it if it matches."""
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
        """Skip blanks and commas, and then `closer` if it follows. Returns whether it did."""
        self.take(rf"(?:{_BLANK},)*{_BLANK}")
        return self.take(closer) is not None

    def mapping(self, keys: Keys, closer: str) -> Node:
        result = self.node({})
        while not self.ends(closer):
            included = self.take(r'include\s+(?=["a-z])')
            result = self.extended(result, self.include(self.file_name(), keys) if included else self.field(keys))
        return result

    def extended(self, mapping: Node, entries: Node) -> Node:
        return merge(mapping, entries)

    def file_name(self) -> Node:
        if not (name := self.take(rf"(?:required\(\s*)?(?:file\(\s*)?({_QUOTED})(?:\s*\))*")):
            raise ConfigError(self.node("").says('only a file of the job folder can be included: include "a.conf".'))
        return self.node(self.unquote(name[1]))

    def field(self, keys: Keys) -> Node:
        """One `key = value`, as a mapping. A dotted key gives nested mappings."""
        place = self.node("")
        names: list[str] = []
        while not names or self.take(r"\."):
            names.append(self.unquote((self.take(_KEY_PART) or self.refuse("a key or a closing brace"))[0]))
        sign = self.take(rf"{_BLANK}(\+=|[:=]|(?=\{{))") or self.refuse(f"'=' after {names[-1]!r}")
        if self.take(rf"(?={_LINE_END}{_BLANK}(?:(?:{_KEY_PART})\.?)++[ \t]*\+?=)"):
            problem = f"{names[-1]!r} has no value, and would take the next key for one."
            self.findings.doubt(place, f'{problem} For an empty text, write "".')
        self.take(_BLANK)
        value = self.value((*keys, *names))
        if sign[1] == "+=":
            value = self.appended(names, value)
        for name in reversed(names):
            value = Node({name: Node(value.value, place.source, place.line, value.tag)}, place.source, place.line)
        return value

    def appended(self, names: list[str], value: Node) -> Node:
        """The value of `key += value`. As in pyhocon, lists and texts are joined, and any other value replaces."""
        earlier = self.node(f"?{'.'.join(names)}", REFERENCE)
        parts = value.value if value.tag == JOINED and isinstance(value.value, list) else [value]
        if any(part.tag == REFERENCE or isinstance(part.value, dict) for part in parts):
            return value
        if isinstance(parts[0].value, list):
            return self.node([earlier, value], JOINED)
        if value.tag in ("str", JOINED):
            return self.node([earlier, self.node(" ", "str"), value], JOINED)
        return value

    def value(self, keys: Keys) -> Node:
        if len(keys) > MAX_DEPTH:
            raise ConfigError(self.node("").says(f"values are nested more than {MAX_DEPTH} deep."))
        parts: list[Node] = []
        while part := self.part(keys):
            parts.append(part)
        if parts and parts[-1].tag == SPACE:
            parts.pop()
        if not parts and keys[-1] != "[]" and self.take(r"(?=[,}]|\Z)"):
            return self.node("", "str")  # pyhocon takes a key with no value for an empty text
        if not parts:
            self.refuse("a value")
        if len(parts) > 1:
            self.check_joined(parts)
        plain = len(parts) == 1 and parts[0].tag != REFERENCE
        return parts[0] if plain else Node(parts, self.source, parts[0].line, JOINED)

    def check_joined(self, parts: list[Node]) -> None:
        """Object to parts that pyhocon garbles: it drops the space after a number or boolean, and misprints null."""
        for part, following in zip(parts, [*parts[1:], None], strict=True):
            typed = isinstance(part.value, str) and not part.tag
            if typed and (part.value == "null" or (following and following.tag == SPACE)):
                self.findings.doubt(part, f"NVFlare garbles the text around {part.value!r}. Put the text in quotes.")

    def part(self, keys: Keys) -> Node | None:
        self.take(r"(?:\\\r?\n\s*)*")  # the value goes on in the next line
        if self.take(r"\{"):
            return self.mapping(keys, r"\}")
        if self.take(r"\["):
            items: list[Node] = []
            node = self.node(items)
            while not self.ends(r"\]"):
                items += filter(self.is_item, [self.value((*keys, "[]"))])
            return node
        if match := self.take(r'"""([\s\S]*?"*)"""[^\S\n]*'):  # pyhocon drops the blank after it
            return self.node(match[1], "str")
        if match := self.take(_QUOTED):
            return self.node(self.unquote(match[0]), "str")
        if match := self.take(r"\$\{(\??[^{}\n]+)\}"):
            return self.node(match[1].strip(), REFERENCE)
        if match := self.take(r"[^\S\n]+"):
            return self.node(match[0], SPACE)
        return None if self.text.startswith("//", self.at) else self.word()

    def is_item(self, item: Node) -> bool:
        """Whether a list keeps the item. pyhocon leaves an empty text out."""
        return item.value != ""

    def word(self) -> Node | None:
        """The next unquoted word. Numbers and keywords get one spelling, and all else is marked as text."""
        if match := self.take(_DURATION):
            advice = "Put it in quotes, or write a number of seconds."
            text = self.node(match[0], "str")
            self.findings.doubt(text, f"NVFlare reads {match[0]!r} as a length of time. {advice}")
            return text
        if match := self.take(_NUMBER):
            if not math.isfinite(number := float(match[0])) or len(match[0]) > 100:
                return self.node(match[0])
            return self.node(str(number if re.search("[.eE]", match[0]) else int(match[0])))
        if match := self.take(_KEYWORD):
            return self.node(match[0].lower())
        return self.node(_unescaped(match[0]), "str") if (match := self.take(_BARE)) else None

    def unquote(self, text: str) -> str:
        return _unescaped(text[1:-1]) if text.startswith('"') else text


class _JsonParser(_Parser):
    """A parser for text that is known to be valid JSON. It reads as Python's `json` does, but keeps the lines."""

    def extended(self, mapping: Node, entries: Node) -> Node:
        """Of a key that is given twice, the later value counts, even if both are mappings."""
        assert isinstance(mapping.value, dict) and isinstance(entries.value, dict)
        mapping.value.update(entries.value)
        return mapping

    def is_item(self, item: Node) -> bool:
        return True

    def word(self) -> Node | None:
        if match := self.take(r"[-+.\w]+"):
            return self.node(match[0].replace("NaN", ".nan").replace("Infinity", ".inf"))
        return None

    def unquote(self, text: str) -> str:
        return str(json.loads(text))


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)
