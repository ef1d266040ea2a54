"""The histograms that a site keeps back when it sends a score."""

import secrets
from dataclasses import replace
from typing import NamedTuple

from ..errors import Error
from ..workflow.records import Score

MAX_WITHHELD = 1024  # scores


class _Withheld(NamedTuple):
    """A whole score, and the latest commit that its site knew of when it sent the rest of it."""

    score: Score
    commit: int


class WithheldHistograms:
    """The scores whose histograms a site has kept back in one view, by the tickets that it sent instead.

    A ticket is random, so only the score's receiver can name it, and none from an earlier view is taken for a new one.
    The receiver may have each pooled once. If it could pool one with others again and again, such as with the scores
    of models that give a constant, the AUCs would tell it each patient's score.

    It may do so until there have been two more commits. That covers scores which describe the round before, and the
    limit frees their memory.
    """

    def __init__(self) -> None:
        self._scores: dict[int, _Withheld] = {}
        self._commits_seen: list[int] = []  # the last two at which a score was kept

    def keep(self, score: Score, latest_commit: int | None) -> Score:
        """Return the score with a ticket in place of its histograms."""
        if not any(part.histogram for part in score.pooled.values()):
            return score
        commit = -1 if latest_commit is None else latest_commit
        if commit not in self._commits_seen:
            self._commits_seen = [*self._commits_seen[-1:], commit]
            self._scores = {ticket: kept for ticket, kept in self._scores.items() if kept.commit in self._commits_seen}
        if len(self._scores) == MAX_WITHHELD:
            del self._scores[next(iter(self._scores))]
        ticket = secrets.randbits(62) | 1 << 62  # always of one size, so that a message's size is too
        self._scores[ticket] = _Withheld(score, commit)
        parts = {
            name: replace(part, histogram=b"", ticket=ticket) if part.histogram else part
            for name, part in score.pooled.items()
        }
        return replace(score, pooled=parts)

    def take(self, ticket: int) -> Score:
        """Give up the histograms of a score, so that this site can take part in pooling them."""
        if ticket not in self._scores:
            raise Error(
                "the histograms of an AUC are gone. A score can be pooled only once, with one set of other scores, "
                "under the name of its own site, and in the round that gave it or the next. A recovery loses them too"
            )
        score = self._scores.pop(ticket).score
        parts = {name: part for name, part in score.pooled.items() if part.histogram}
        return Score(score.examples, {name: score.metrics[name] for name in parts}, pooled=parts)
