"""Whether a site is about to train a round again that its executor's process has trained already."""

from collections.abc import Mapping


class RepeatedTraining:
    """A count of the updates that the site's code has trained and that a new view has thrown away.

    `ctx.state` goes back with the job, but a script's variables do not: they still hold that training.
    """

    def __init__(self) -> None:
        self._workflow = 0
        self._view = 0
        self._rounds: list[int] = []  # of the updates that were trained or reused in that view
        self._discarded = 0

    def enter(self, workflow: int, view: int, line: Mapping[int, int]) -> None:
        """Note the view of the next task. A new view throws away the updates that the one before did not commit.

        `line` maps each view to the last round committed in it.
        """
        if view == self._view:
            return
        if workflow == self._workflow:
            committed = line.get(self._view, -1)
            self._discarded += sum(round > committed for round in self._rounds)
        else:
            self._discarded = 0
        self._workflow = workflow
        self._view = view
        self._rounds = []

    @property
    def is_ahead(self) -> bool:
        """Whether the process has trained an update that was thrown away, and has not been used again since."""
        return self._discarded > 0

    def reuse(self, round: int) -> None:
        """Note that a finished update is used again, so that its training counts after all."""
        self._rounds.append(round)
        self._discarded = max(self._discarded - 1, 0)

    def train(self, round: int) -> None:
        """Note that a task is about to train. The count starts anew, since that task is told of the lost training."""
        self._rounds.append(round)
        self._discarded = 0
