"""Configuration as it was written: untyped text that knows its place, whichever format it came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..errors import ConfigError, escaped, shareable
from .hints import Hints


@dataclass(eq=False, slots=True)
class Node:
    """A scalar, list or mapping of a configuration, with its file and line. A scalar is still text."""

    value: str | list[Node] | dict[str, Node]
    source: str
    line: int = 0
    """For an entry of a mapping, the line of its key. 0 where the source has no lines."""
    tag: str = ""
    """The type that the author gave a scalar: "str" for quotes, "float" for `!!float`, and so on."""

    def says(self, message: str) -> str:
        """The message after this node's place, as in `job.yaml:9: message`."""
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
    """The text that may leave a site in place of a fault's message, by message.

    The job's own code words some messages, and they may quote data. So a message with no outline stays at the site.
    """
    strict: bool = False
    """Whether a `doubt` is a fault."""
    hints: Hints = field(default_factory=Hints)
    """For a wrong name where the tree also says how many right ones there are."""

    def fault(self, node: Node, message: str, outline: str | None = None) -> None:
        self.faults.append((node, message))
        if outline is not None:
            self.outlines[message] = outline

    def note(self, node: Node, message: str) -> None:
        """Record a warning, which does not stop the job."""
        self.notes.append(node.says(message))

    def doubt(self, node: Node, message: str) -> None:
        """Record that a value can be read, but hardly as its author meant: a fault if `strict`, and else a note."""
        if self.strict:
            self.fault(node, message)
        else:
            self.note(node, message)

    def raise_faults(self) -> None:
        """Raise one ConfigError with all faults so far, in the order of their files and lines, if there are any."""
        if not self.faults and not self.placed:
            return
        with_line = [(node, message) for node, message in self.faults if node.line]
        without_line = [(node, message) for node, message in self.faults if not node.line]
        ordered = sorted(with_line, key=lambda fault: (fault[0].source, fault[0].line)) + without_line
        error = ConfigError(*dict.fromkeys([*self.placed, *(node.says(message) for node, message in ordered)]))
        outlines = [node.says(self.outlines.get(message, "this fails its check")) for node, message in ordered]
        raise shareable(error, "\n".join(dict.fromkeys(outlines)) or "the job cannot be read")
