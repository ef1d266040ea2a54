"""The server's record of a job's commits: their order, who holds them, and which are still needed."""

from ..errors import Error
from .events import ModelFile
from .protocol import Commit, Kept


class Ledger:
    def __init__(self) -> None:
        self.view = 0
        self.tasks = 0
        self.last: Kept | None = None
        self.best: Kept | None = None
        self.files: dict[str, ModelFile] = {}
        self._held: list[Kept] = []
        self._pinned: set[Kept | None] = set()
        self.begin_workflow()

    def begin_workflow(self) -> None:
        self.checkpoint: Kept | None = None
        self.final = False
        self.trained = False  # whether `last` and `best` are this workflow's
        self._committers: dict[int, str] = {}
        self._early: dict[int, list[tuple[str, Commit]]] = {}

    def begin_view(self) -> int:
        self.view += 1
        self._early.clear()
        self._pinned = {self.checkpoint, self.last, self.best}  # a slow site may fetch these at any time in the view
        return self.view

    def add(self, site: str, commit: Commit) -> list[Commit]:
        """The commits that can be recorded now. Those of different sites may overtake each other on their way."""
        if commit.view != self.view or self.final:
            self._held.append(Kept(commit.view, commit.round, site))
            return []
        if commit.after is not None and commit.after not in self._committers:
            self._early.setdefault(commit.after, []).append((site, commit))
            return []
        ready = [(site, commit)]
        for committer, entry in ready:
            self._record(committer, entry)
            ready.extend(self._early.pop(entry.round, ()))
        return [entry for _, entry in ready]

    def garbage(self) -> list[Kept]:
        """Commits that their holders can drop now."""
        needed = self._pinned | {self.checkpoint, self.last, self.best}
        unneeded = [kept for kept in self._held if kept not in needed]
        self._held = [kept for kept in self._held if kept in needed]
        return unneeded

    def _record(self, site: str, commit: Commit) -> None:
        if other := self._committers.get(commit.round):
            raise Error(f"round {commit.round} was committed by {other} and again by {site}; one site commits a round")
        self._committers[commit.round] = site
        self._held.append(kept := Kept(commit.view, commit.round, site))
        self.final |= commit.final
        if self.checkpoint is None or kept.round > self.checkpoint.round:
            self.checkpoint = kept
        if not commit.has_model:
            return
        if not self.trained:
            self.trained, self.last, self.best = True, None, None
        if self.last is None or kept.round > self.last.round:
            self.last = kept
        if commit.record and commit.record.best and (self.best is None or kept.round > self.best.round):
            self.best = kept
