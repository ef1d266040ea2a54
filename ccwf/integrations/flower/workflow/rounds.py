"""The rounds of a run, as far as its messages show them."""

from dataclasses import dataclass, field

from ....errors import Error, SiteError
from ....workflow.records import Round, Score
from ..envelopes import EVALUATE, TRAIN, Instruction
from .node import Response

NO_REPLY = "the ServerApp ended without a reply from any node"


@dataclass
class _Tally:
    """What has come of one kind of message."""

    has_succeeded: bool = False
    first_failure: SiteError | None = None


@dataclass
class _OpenRound:
    """The replies since the last round ended, by site."""

    contributors: dict[str, Score] = field(default_factory=dict)
    scores: dict[str, Score] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)
    has_replies: bool = False


class RoundBook:
    """The record of the replies, in the rounds that the server is told of.

    A round ends when a message names another one. Rounds are numbered on without a gap, even if the app starts its
    own numbers again. Only replies to `train` and `evaluate` show their figures: those of a query are its result.
    """

    def __init__(self, first_round: int) -> None:
        self.current = first_round
        self.ended: dict[int, Round] = {}
        """The records that may not have reached the server yet, by round."""
        self._named: int | None = None
        self._open = _OpenRound()
        self._training = _Tally()
        self._all = _Tally()

    def note_message(self, instruction: Instruction) -> None:
        if instruction.round is None or instruction.category not in (TRAIN, EVALUATE):
            return
        if self._named not in (None, instruction.round) and self._open.has_replies:
            self.end_round()
        self._named = instruction.round

    def note_reply(self, instruction: Instruction, site: str, response: Response) -> None:
        if response.error is not None:
            self._note_failure(instruction, site, f"its ClientApp failed: {response.error}")
            return
        entries = self._open
        entries.has_replies = True
        is_training = instruction.category == TRAIN
        self._all.has_succeeded = True
        if is_training:
            entries.trained.add(site)
            entries.absent.pop(site, None)
            self._training.has_succeeded |= instruction.round is None
        if (score := response.score()) is not None and instruction.category in (TRAIN, EVALUATE):
            (entries.contributors if is_training else entries.scores)[site] = score

    def note_silence(self, instruction: Instruction, site: str) -> None:
        self._note_failure(instruction, site, "it did not reply before the ServerApp's timeout or the message's ttl")

    def _note_failure(self, instruction: Instruction, site: str, why: str) -> None:
        self._open.has_replies = True
        is_training = instruction.category == TRAIN
        for tally in (self._all, self._training) if is_training else (self._all,):
            what = "training" if tally is self._training else "message"
            tally.first_failure = tally.first_failure or SiteError(site, f"no {what} succeeded at any site. Here {why}")
        if is_training:
            self._open.contributors.pop(site, None)
            self._open.absent[site] = why

    def end_round(self) -> None:
        """A site has trained only if its last reply to `train` in the round says so, since SecAgg+ takes four."""
        entries = self._open
        self._training.has_succeeded |= bool(entries.trained - entries.absent.keys())
        self.ended[self.current] = Round(
            contributors=_fit_to_average(entries.contributors),
            scores=_fit_to_average(entries.scores),
            absent=dict(sorted(entries.absent.items())),
        )
        self.current += 1
        self._open = _OpenRound()

    def failure(self) -> Error | None:
        """Why a run whose ServerApp has returned has failed all the same: no training succeeded, or no reply did."""
        for tally in (self._training, self._all):
            if tally.first_failure and not tally.has_succeeded:
                return tally.first_failure
        return None if self._all.has_succeeded else Error(NO_REPLY)


def _fit_to_average(scores: dict[str, Score]) -> dict[str, Score]:
    """Leave out the scores that a commit would refuse: the app need not count as ccwf's own workflows must."""
    weighted = {site: score for site, score in sorted(scores.items()) if score.examples}
    counted = {site: score for site, score in weighted.items() if score.counted}
    return counted or weighted
