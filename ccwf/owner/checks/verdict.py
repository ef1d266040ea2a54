"""What a check reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from ..session import OwnerSession


@dataclass(frozen=True)
class Verdict:
    """The outcome of trying one thing that a site needs. It is a line of the command `check`."""

    subject: str
    """What was tried, in a word: "server", "data", "disk"."""
    found: str
    """What was seen, as a phrase without a full stop."""
    fix: str | None = None
    """What the owner has to do, in whole sentences. None means that all is well."""


Check: TypeAlias = Callable[[OwnerSession], Iterable[Verdict]]
"""Tries one part of a site, in bounded time, and leaves a running daemon undisturbed."""
