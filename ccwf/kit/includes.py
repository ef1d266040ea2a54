"""The key `include` of project.yml, which puts the entries of other files in its place."""

import os
from pathlib import Path

from ..config.section import read_tree
from ..config.tree import Findings, Node
from ..errors import ConfigError

MAX_INCLUDES = 1000
MAX_INCLUDE_DEPTH = 10
MAX_INCLUDED_VALUES = 200_000


def read_with_includes(path: Path, findings: Findings) -> Node:
    """The file's tree, with every `include` replaced. Of two entries with one key, the later one wins."""
    return _Includer(path.parent.resolve(), findings).expanded(read_tree(path, findings), path, 0)


class _Includer:
    """A reader of the files that one project includes. It counts them, since a few files could multiply each other.

    It stays within `home`, the folder of project.yml, since a participant may have written one of the files.
    """

    def __init__(self, home: Path, findings: Findings) -> None:
        self._home = home
        self._findings = findings
        self._files = 0
        self._values = 0

    def expanded(self, node: Node, path: Path, depth: int) -> Node:
        """`node`, which is from the file `path`, `depth` includes below project.yml, without its includes."""
        self._values += bool(depth)
        if self._values > MAX_INCLUDED_VALUES:
            raise ConfigError(node.says(f"the included files hold more than {MAX_INCLUDED_VALUES:,} values."))
        if isinstance(node.value, list):
            node.value = [self.expanded(item, path, depth) for item in node.value]
        elif isinstance(node.value, dict):
            entries: dict[str, Node] = {}
            for key, entry in node.value.items():
                if key != "include":
                    entries[key] = self.expanded(entry, path, depth)
                    continue
                for name in entry.value if isinstance(entry.value, list) else [entry]:
                    entries |= self._entries_of(name, path.parent, depth + 1)
            node.value = entries
        return node

    def _entries_of(self, name: Node, folder: Path, depth: int) -> dict[str, Node]:
        self._files += 1
        if not isinstance(name.value, str) or not name.value:
            raise ConfigError(name.says("include must name a file, or list several."))
        if depth > MAX_INCLUDE_DEPTH:
            raise ConfigError(name.says(f"includes go more than {MAX_INCLUDE_DEPTH} deep, or a file includes itself."))
        if self._files > MAX_INCLUDES:
            raise ConfigError(name.says(f"there are more than {MAX_INCLUDES:,} includes."))
        path = folder / name.value
        if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
            raise ConfigError(name.says(f"cannot include {name.value!r:.200}: there is no such file."))
        if not path.resolve().is_relative_to(self._home):
            raise ConfigError(
                name.says(f"cannot include {name.value!r:.200} from outside {self._home}. Copy it there.")
            )
        root = self.expanded(read_tree(path, self._findings), path, depth)
        if not isinstance(root.value, dict):
            raise ConfigError(name.says(f"cannot include {name.value!r:.200}, which is no mapping."))
        return root.value
