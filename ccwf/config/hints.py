"""The hints for many wrong names among many right ones."""

from collections.abc import Iterable

from ..errors import suggest

MAX_COMPARISONS = 10_000


class Hints:
    """An allowance of "Did you mean" for the wrong names of one job or list.

    Each hint compares with every known name. So once that has been done often, further wrong names get none, and a
    long list of faults costs no more than its length.
    """

    def __init__(self) -> None:
        self._compared = 0

    def candidates(self, known: Iterable[str]) -> list[str]:
        """The names to compare a wrong one with. Once the allowance is spent, `known` is not even read."""
        names = list(known) if self._compared < MAX_COMPARISONS else []
        self._compared += len(names)
        return names

    def suggest(self, word: str, known: Iterable[str]) -> str:
        names = self.candidates(known)
        return suggest(word, names) if names else ""
