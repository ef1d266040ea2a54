"""A file's variables: first the format's own `${path}`, and then NVFlare's `{name}`."""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, pairwise
from typing import cast

from ....config.tree import Findings, Node
from ....config.typed_values import free_scalar
from ....config.yaml_reader import MAX_DEPTH, MAX_VALUES
from ....errors import ConfigError, suggest
from .hocon import JOINED, MERGED, REFERENCE, SPACE, Keys, merge

AT_THE_SITE = ("SITE_NAME", "JOB_ID", "WORKSPACE", "JOB_CUSTOM_DIR", "JOB_CONFIG_DIR", "SECURE_MODE")
MEANINGLESS = ("ROOT_URL", "CP_URL", "RELAY_URL", "PYTHONPATH")
_LATER = (*AT_THE_SITE, *MEANINGLESS, "site", "data", "workdir", "job_id")
_WHOLE = re.compile(r"\{([@$]?[A-Za-z_][\w.\[\]-]*)((?::\w+=[^:{}]*)*)\}")
# A field has no attribute, and no width above 999: a job must neither look into Python's objects nor fill the memory.
_FIELD = re.compile(r"\{([@$]?[A-Za-z_][\w-]*)((?:\[[\w-]+\])*)(![rsa])?(:(?![^{}]*\d{4})[\w<>^+.,%#-]*)?\}")
_NO_ENVIRONMENT = " ccwf reads no environment variable or secret here: define it in the file, and override it."


@dataclass
class Substitutions:
    """The replacement of the variables in one file, whose tree is `root`, within a limit on how much they expand."""

    root: Node
    findings: Findings
    used: set[str] = field(default_factory=set)
    """The top-level keys that have been referred to."""
    _work: int = 0

    def resolved(self) -> dict[str, Node]:
        """A copy of the file's entries, with no `${path}` left."""
        root = self._resolve(self.root, (), None, 0)
        assert root is not None and isinstance(root.value, dict)
        return root.value

    def expand(self, node: Node, variables: Mapping[str, Node], depth: int = 0) -> Node:
        """A copy of a resolved node, with no `{name}` left but those that only a site can fill in."""
        self._count(node, depth)
        value = node.value
        if isinstance(value, dict):
            value = {key: self.expand(entry, variables, depth + 1) for key, entry in value.items()}
        elif isinstance(value, list):
            value = [self.expand(item, variables, depth + 1) for item in value]
        elif match := _WHOLE.fullmatch(value.strip()):
            pairs = (pair.partition("=") for pair in match[2].split(":")[1:])
            own = {key: Node(text, node.source, node.line) for key, _, text in pairs}
            scope = ChainMap(own, cast(dict[str, Node], variables)) if own else variables
            return self._variable(match[1], node, scope, depth, needed=True) or node
        elif "${secret:" in value:
            self.findings.fault(node, f"this refers to a secret.{_NO_ENVIRONMENT}")
        else:
            value = self._formatted(node, variables, depth)
        return Node(value, node.source, node.line, node.tag)

    def _variable(
        self, name: str, place: Node, variables: Mapping[str, Node], depth: int, *, needed: bool
    ) -> Node | None:
        """The variable's value. None if it has none, or if a site fills it in, which wins over a key of that name."""
        if name in variables and name not in AT_THE_SITE:
            self.used.add(name)
            return self.expand(variables[name], variables, depth + 1)
        if name not in _LATER:
            known = chain(variables, AT_THE_SITE)
            hint = _NO_ENVIRONMENT if name[0] == "$" else self.findings.hints.suggest(name, known)
            report = self.findings.doubt if needed or name[0] == "$" else self.findings.note
            report(place, f"this file has no variable {name!r}.{hint}")
        return None

    def _formatted(self, node: Node, variables: Mapping[str, Node], depth: int) -> str:
        """The text with its fields filled in. NVFlare uses `str.format`, so `{lr:.3f}`, `{a[b]}` and `{{` work."""

        def field(match: re.Match[str]) -> str:
            name, indices, conversion, spec = match.groups()
            if (found := self._variable(name, node, variables, depth, needed=False)) is None:
                return match[0]
            try:
                return f"{{0{indices}{conversion or ''}{spec or ''}}}".format(_plain(found))
            except (LookupError, TypeError, ValueError, OverflowError):
                self.findings.doubt(node, f"{match[0]} does not fit the value of {name!r}.")
                return match[0]

        text = str(node.value)
        stray = not re.fullmatch(rf"(?:[^{{}}]|\{{\{{|\}}\}}|{_FIELD.pattern})*+", text)  # such as JSON's braces
        names = {match[1] for match in _FIELD.finditer(re.sub(r"\{\{[^{}]*\}\}", "", text))}
        if not stray:
            text = re.sub(rf"\{{\{{|\}}\}}|({_FIELD.pattern})", lambda match: match[1] or match[0][0], text)
        known = {name for name in names if name in variables or name in AT_THE_SITE}
        if known and (stray or names - known - {*_LATER}):
            difference = "NVFlare fills in none, as it has other braces too. Double those."
            self.findings.note(node, f"ccwf fills in the variables of this text. {difference}")
        return _FIELD.sub(field, text)

    def _resolve(self, node: Node, keys: Keys, earlier: Node | None, depth: int) -> Node | None:
        """A copy of the node with each `${path}` replaced, or None for a `${?path}` that does not exist.

        `earlier` is what the node's key held before, to which `a = ${a} [1]` refers.
        """
        self._count(node, depth)
        value = node.value
        depth += 1
        if node.tag == REFERENCE:
            return self._follow(node, keys, earlier, depth)
        if isinstance(value, dict):
            entries = {key: self._resolve(entry, (*keys, key), None, depth) for key, entry in value.items()}
            value = {key: entry for key, entry in entries.items() if entry}
        elif isinstance(value, list) and node.tag == MERGED:
            old = self._resolve(value[0], keys, earlier, depth)
            new = self._resolve(value[1], keys, old, depth)
            return merge(old, new) if new else old
        elif isinstance(value, list):
            items = [self._resolve(part, keys, earlier, depth) for part in value]
            # A `${?path}` that does not exist goes, and as in pyhocon so does the blank after it.
            value = [item for before, item in pairwise([node, *items]) if item and (before or item.tag != SPACE)]
            if node.tag == JOINED:
                return _join(node, value)
        return Node(value, node.source, node.line, node.tag)

    def _follow(self, node: Node, keys: Keys, earlier: Node | None, depth: int) -> Node | None:
        """The resolved value that a reference names."""
        name = str(node.value).removeprefix("?")
        path = tuple(key.strip('"') for key in re.findall(r'"[^"]*"|[^.]+', name)) or (name,)
        found = earlier if path == keys else self.root
        known: dict[str, Node] = {}  # the entries among which the last key was sought
        for number, key in enumerate(path if path != keys else ()):
            if found and found.tag in (JOINED, MERGED):
                found = self._resolve(found, path[:number], None, depth)
            known = found.value if found and isinstance(found.value, dict) else {}
            found = known.get(key)
        self.used.add(path[0])
        if found is None and name == node.value:
            raise ConfigError(node.says(f"this file has no {name!r}.{suggest(path[-1], known) or _NO_ENVIRONMENT}"))
        return found and self._resolve(found, path, None, depth)

    def _count(self, node: Node, depth: int) -> None:
        """Count the work on one node, and refuse a file that takes too much or nests too deep."""
        self._work += 1 + len(node.value) // 100
        if depth > 2 * MAX_DEPTH or self._work > MAX_VALUES:
            raise ConfigError(node.says("the variables refer to each other in a circle, or expand to too much."))


def _join(node: Node, parts: list[Node]) -> Node | None:
    """The one value of parts that stand side by side: merged mappings, a joined list, or a text."""
    if not node.source.endswith((".yml", ".yaml")):  # for pyhocon, a reference to null stands for nothing
        parts = [part for part in parts if part.tag or part.value != "null"]
    solid = [part for part in parts if part.tag != SPACE]
    if len(solid) <= 1:
        return solid[0] if solid else None
    if all(isinstance(part.value, dict) for part in solid):
        return reduce(merge, solid)
    if all(isinstance(part.value, list) for part in solid):
        return Node([item for part in solid for item in part.value if isinstance(item, Node)], node.source, node.line)
    if not all(isinstance(part.value, str) for part in solid):
        raise ConfigError(node.says("text, lists and mappings cannot be joined. Is a comma or a quote missing?"))
    # Values are joined as Python prints them, which is what a script's argument parser has always been given.
    text = "".join(str(part.value if part.tag == SPACE else _plain(part)) for part in parts)
    return Node(text, node.source, node.line, "str")


def _plain(node: Node) -> object:
    if isinstance(node.value, dict):
        return {key: _plain(entry) for key, entry in node.value.items()}
    return list(map(_plain, node.value)) if isinstance(node.value, list) else free_scalar(node.value, node.tag)
