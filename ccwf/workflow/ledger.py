"""All that the server must remember of a job in order to go on with it. It is stored before it is acted on."""

from msgspec import Struct, structs

from .events import JobFinished, ModelFile
from .protocol import Commit, Kept

WHOLE_VIEW = 2**62


class Ledger(Struct, kw_only=True):
    epoch: int = 0
    """Rises whenever a server takes the job up, so that no number of a task or session comes twice."""
    workflow: int = 0
    view: int = 0
    line: dict[int, int] = {}
    """The last round that was committed in each view. Work beyond it never counts."""
    checkpoint: Kept | None = None
    begun: bool = False
    final: bool = False
    trained: bool = False
    """Whether `last` and `best` are the current workflow's."""
    last: Kept | None = None
    best: Kept | None = None
    pinned: list[Kept] = []
    """Those that the current view began with, which a slow site may still fetch."""
    finals: list[Kept] = []
    files: dict[str, ModelFile] = {}
    restarts: dict[str, int] = {}
    outcome: JobFinished | None = None

    def begin_view(self) -> None:
        self.view += 1
        self.begun = True
        self.pinned = self._current()

    def record(self, site: str, commit: Commit) -> None:
        kept = Kept(commit.view, commit.round, commit.digest, (site, commit.second) if commit.second else (site,))
        self.final |= commit.final
        if self.checkpoint is None or kept.round > self.checkpoint.round:
            self.checkpoint = kept
            self.line[kept.view] = kept.round
        if not commit.has_model:
            return
        if not self.trained:
            self.trained, self.last, self.best = True, None, None
        if commit.record and commit.record.previous and commit.record.previous.best:
            self.best = self.last
        if self.last is None or kept.round > self.last.round:
            self.last = kept
        if commit.record and commit.record.best and (self.best is None or kept.round > self.best.round):
            self.best = kept

    def add_holder(self, site: str, view: int, round: int) -> None:
        def with_site(kept: Kept | None) -> Kept | None:
            if kept is None or (kept.view, kept.round) != (view, round) or site in kept.holders:
                return kept
            return structs.replace(kept, holders=(*kept.holders, site))

        self.checkpoint, self.last, self.best = map(with_site, (self.checkpoint, self.last, self.best))

    def conclude(self) -> None:
        """The workflow ends with no final commit, so all that the sites did in this view counts."""
        if not self.final:
            self.final, self.line[self.view] = True, WHOLE_VIEW

    def next_workflow(self) -> None:
        self.finals = list(dict.fromkeys([*self.finals, *self._current()]))
        self.workflow += 1
        self.checkpoint, self.begun, self.final, self.trained = None, False, False, False

    def needed(self) -> tuple[tuple[int, int], ...]:
        """The view and round of each checkpoint that its holders must keep."""
        return tuple({(kept.view, kept.round): None for kept in (*self._current(), *self.pinned, *self.finals)})

    def _current(self) -> list[Kept]:
        return [kept for kept in (self.checkpoint, self.last, self.best) if kept is not None]
