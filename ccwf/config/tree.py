"""Configuration as it was written: untyped text that knows its place, whichever format it came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..errors import ConfigError, escaped, shareable


@dataclass(eq=False, slots=True)
class Node:
    value: str | list[Node] | dict[str, Node]
    source: str
    line: int = 0
    """For an entry of a mapping, its key's. 0 where the source has no lines."""
    tag: str = ""
    """The type that the author gave a scalar: "str" for quotes, "float" for `!!float`, and so on."""

    def says(self, message: str) -> str:
        return escaped(f"{self.source}:{self.line}: {message}" if self.line else f"{self.source}: {message}")


@dataclass
class Findings:
    """What reading a tree has turned up so far. Faults are collected, so that one run shows them all."""

    faults: list[tuple[Node, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    values: dict[Node, Any] = field(default_factory=dict)
    """What each node was read as."""
    replaced: list[tuple[str, Node | None]] = field(default_factory=list)
    """Each override's key and the node whose place it took, or None for a default."""
    placed: list[str] = field(default_factory=list)
    """Faults that already name their place, such as those of a file that gave no tree."""
    outlines: dict[str, str] = field(default_factory=dict)
    """What a site may say of a fault. The job's own code words some, so one that is not here stays at the site."""
    strict: bool = False
    """Whether a `doubt` is a fault."""

    def fault(self, node: Node, message: str, outline: str | None = None) -> None:
        self.faults.append((node, message))
        if outline is not None:
            self.outlines[message] = outline

    def note(self, node: Node, message: str) -> None:
        self.notes.append(node.says(message))

    def doubt(self, node: Node, message: str) -> None:
        """A value has a reading, but hardly the one that its author meant."""
        if self.strict:
            self.fault(node, message)
        else:
            self.note(node, message)

    def raise_faults(self) -> None:
        if self.faults or self.placed:
            ordered = sorted((f for f in self.faults if f[0].line), key=lambda f: (f[0].source, f[0].line))
            ordered += (fault for fault in self.faults if not fault[0].line)
            error = ConfigError(*dict.fromkeys([*self.placed, *(node.says(message) for node, message in ordered)]))
            outlines = [node.says(self.outlines.get(message, "this fails its check")) for node, message in ordered]
            raise shareable(error, "\n".join(dict.fromkeys(outlines)) or "the job cannot be read")
