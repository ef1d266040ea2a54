"""Updates that a site keeps until their round is committed, so that a new view need not train them again."""

from typing import NamedTuple

from ..execution.calls import Outcome
from ..tensors.buffers import page_out
from ..tensors.frozen.split_model import changing_part
from ..tensors.packed import Packed


class TrainingInputs(NamedTuple):
    """What an update was trained from. The state and the model are given by their digests."""

    workflow: int
    state: bytes
    model: bytes


class _KeptUpdate(NamedTuple):
    """One round's update, with what it was trained from."""

    inputs: TrainingInputs
    outcome: Outcome
    view: int
    """The last view in which it was asked for."""


class KeptUpdates:
    """The updates of the latest two rounds, which is as far as a job that commits every round can go back."""

    def __init__(self) -> None:
        self._by_round: dict[int, _KeptUpdate] = {}

    def take(self, round: int, view: int, inputs: TrainingInputs) -> Outcome | None:
        """The round's update from an earlier view. A workflow that asks twice in one view means to train again."""
        kept = self._by_round.pop(round, None)
        if kept is not None and kept.view != view and kept.inputs == inputs:
            return kept.outcome
        return None

    def keep(self, round: int, view: int, inputs: TrainingInputs, outcome: Outcome) -> None:
        self._by_round[round] = _KeptUpdate(inputs, outcome, view)

    def make_room(self, round: int) -> None:
        """Free memory for the training of `round`. A large update that is still kept then waits in its file."""
        self.forget(through=round - 2)
        for kept in self._by_round.values():
            if isinstance(kept.outcome.model, Packed):
                page_out(changing_part(kept.outcome.model).data)

    def forget(self, through: float) -> None:
        self._by_round = {round: kept for round, kept in self._by_round.items() if round > through}
