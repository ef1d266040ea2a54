"""Procedures that need several sums, written as generators without I/O.

A procedure yields a list of questions, and is sent the list of their answers. It runs alike at every site, so it may
branch only on what all sites know: totals, and the result of `Floor.anywhere`.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Question:
    """Asks for `function(table, *arguments)`: its sum over all sites, or this site's own."""

    function: Callable[..., Array]
    arguments: tuple[Any, ...]
    is_summed: bool = True


@dataclass(frozen=True)
class Share:
    """Asks for the sum over all sites of integers that each has at hand."""

    numbers: Array


Steps: TypeAlias = Generator[list[Question | Share], list[Array], T]


def total(question: Question) -> Steps[Array]:
    """The sum of all sites' answers."""
    (answer,) = yield [question]
    return answer


def together(procedures: Iterable[Steps[T]]) -> Steps[list[T]]:
    """The results of `procedures`, which run side by side, so that all take no more sums than the longest."""
    running = dict(enumerate(procedures))
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(running)
    while True:
        asked = {}
        for index, procedure in list(running.items()):
            try:
                asked[index] = procedure.send(answers[index])
            except StopIteration as end:
                results[index] = end.value
                del running[index]
        if not running:
            return [results[index] for index in sorted(results)]
        replies = iter((yield [question for questions in asked.values() for question in questions]))
        answers = {index: [next(replies) for _ in questions] for index, questions in asked.items()}


@dataclass(frozen=True)
class Floor:
    """The smallest count that may be shown, and which counts it applies to.

    A rule is applied in two moves: `counts` gives what it must hold for, and `anywhere` says whether it is broken. So
    the same code judges the totals in a secure job, and each site's own counts in any other.
    """

    rows: int
    is_secure: bool

    def is_small(self, counts: Any) -> Array:
        return np.asarray((counts > 0) & (counts < self.rows))

    def counts(self, question: Question) -> Steps[Array]:
        """The totals in a secure job. In any other, this site's own counts, which stay here."""
        (answer,) = yield [replace(question, is_summed=self.is_secure)]
        return answer

    def anywhere(self, flags: Any) -> Steps[Array]:
        """Which of `flags`, made from `counts`, are set at any site."""
        flags = np.asarray(flags, dtype=bool)
        if self.is_secure:
            return np.asarray(flags)
        (votes,) = yield [Share(flags.astype(np.int64))]
        return np.asarray(votes > 0)

    def pooled(self, counts: Array) -> Steps[Array]:
        """The totals of numbers that were made from `counts`. Ask only for those that have been judged."""
        if self.is_secure:
            return counts
        (totals,) = yield [Share(counts.astype(np.int64))]
        return totals
