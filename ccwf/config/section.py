"""A YAML mapping with a fixed set of keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import suggest
from .text_file import read_text
from .tree import Findings, Node
from .typed_values import INVALID, NULLS, read
from .yaml_reader import parse_yaml


def read_tree(path: Path, findings: Findings) -> Node:
    return parse_yaml(read_text(path), str(path), findings)


def is_empty(node: Node) -> bool:
    """Whether the node was left blank, or is an unquoted null."""
    return node.value in NULLS and not node.tag


class Section:
    """A mapping, checked against `hints`, which gives the type of each key that it may have.

    `values` has the entries that are known and of the right type, and each other entry is a fault in `findings`. An
    entry whose type is `Node` is not read: the caller takes it from `nodes`. `owner` names the mapping in messages, and
    `advice` has what to say of particular unknown keys.
    """

    def __init__(
        self, node: Node, hints: Mapping[str, Any], owner: str, findings: Findings, advice: Mapping[str, str] = {}
    ) -> None:
        self._node = node
        self._findings = findings
        self.nodes = node.value if isinstance(node.value, dict) else {}
        self.values: dict[str, Any] = {}
        keys = ", ".join(hints)
        if not isinstance(node.value, dict) and not is_empty(node):
            findings.fault(node, f"{owner} must be a mapping, written 'key: value', with keys from: {keys}.")
        for key, entry in self.nodes.items():
            if key not in hints:
                hint = advice.get(key) or suggest(key, hints).strip() or f"Its keys are {keys}."
                self.fault(key, f"{owner} has no key {key!r}. {hint}")
            elif hints[key] is not Node:
                self._read(key, entry, hints[key])

    def fault(self, key: str, message: str) -> None:
        """Record a fault at the key's line, or at the mapping's if the key is missing."""
        self._findings.fault(self.nodes.get(key, self._node), message)

    def _read(self, key: str, entry: Node, hint: Any) -> None:
        if is_empty(entry) and type(None) not in getattr(hint, "__args__", ()):
            self.fault(key, f"{key} has no value. Give it one, or remove the line.")
        elif (value := read(entry, hint, key, self._findings)) is not INVALID:
            self.values[key] = value
