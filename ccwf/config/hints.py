"""The hints for many wrong names among many right ones."""

from collections.abc import Iterable

from ..errors import suggest

MAX_HINTS = 10


class Hints:
    """An allowance of "Did you mean" for the wrong names of one job or list.

    Each hint takes a look at every known name. So only the first few wrong names get one, and a long list of faults
    costs no more than its length.
    """

    def __init__(self) -> None:
        self._asked = 0

    def take(self) -> bool:
        """Use up one hint, and return whether there was one left."""
        self._asked += 1
        return self._asked <= MAX_HINTS

    def suggest(self, word: str, known: Iterable[str]) -> str:
        """As `errors.suggest`, while hints are left. After that, `known` is not read."""
        return suggest(word, known) if self.take() else ""
