"""All that the server must remember of a job in order to go on with it. It is stored before it is acted on."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from msgspec import Struct, structs

from ..protocol.events import JobFinished, ModelFile
from ..protocol.messages import CheckpointRef, Commit, StateSaved, View
from ..protocol.plan import Plan
from ..protocol.results import MODELS, Which

WHOLE_VIEW = 2**62
MAX_LENT = 4  # `last` and `best` of two downloads
MAX_UNCOMMITTED_STATES = 4  # that are remembered for one site, which is at most two rounds ahead of the commits

Holds: TypeAlias = Callable[[str], bool]
"""Whether a site could hand over its checkpoints now."""


class CommitLedger(Struct, kw_only=True):
    epoch: int = 0
    """Rises whenever a server takes the job up, so that no number of a task or session comes twice."""
    workflow: int = 0
    view: int = 0
    line: dict[int, int] = {}
    """The last round that was committed in each view. Work beyond it never counts."""
    checkpoint: CheckpointRef | None = None
    begun: bool = False
    final: bool = False
    trained: bool = False
    """Whether `last` and `best` are the current workflow's."""
    last: CheckpointRef | None = None
    best: CheckpointRef | None = None
    pinned: list[CheckpointRef] = []
    """Those that the current view began with, which a slow site may still fetch."""
    finals: list[CheckpointRef] = []
    lent: list[CheckpointRef] = []
    """Those that the latest downloads began with."""
    keepers: tuple[str, ...] = ()
    """The result sites of the workflow that committed `last`."""
    files: dict[str, ModelFile] = {}
    restarts: dict[str, int] = {}
    processes: dict[str, bytes] = {}
    """The id of each site's job process, by which a restarted server sees that a site has restarted too."""
    states: dict[str, list[StateSaved]] = {}
    """For each site, its last `ctx.state` in committed work, and those since."""
    outcome: JobFinished | None = None

    def begin_view(self, workflow: int, live: Collection[str], holds: Holds, *, closing: bool) -> View:
        """The next view. It names only those holders of a checkpoint that can hand it over."""

        def reachable(kept: CheckpointRef | None) -> CheckpointRef | None:
            return kept and structs.replace(kept, holders=tuple(filter(holds, kept.holders)))

        self.view += 1
        self.begun = True
        self.pinned = self._current()
        with_models = self.trained or not closing
        return View(
            number=self.view,
            workflow=workflow,
            live=tuple(live),
            checkpoint=None if closing else reachable(self.checkpoint),
            last=reachable(self.last) if with_models else None,
            best=reachable(self.best) if with_models else None,
            closing=closing,
            line=dict(self.line),
            needed=self.needed(),
            states={site: saved for site in live if (saved := self._committed_state(site))},
        )

    def wanted(self, plan: Plan, *, closing: bool) -> list[CheckpointRef]:
        """The checkpoints that the next view cannot do without."""
        if closing:
            return list(filter(None, (self.last, self.best))) if self.trained and plan.result_sites else []
        return list(filter(None, (self.checkpoint, self.last)))

    def unreachable(self, plan: Plan, holds: Holds, *, closing: bool) -> CheckpointRef | None:
        return next((kept for kept in self.wanted(plan, closing=closing) if not any(map(holds, kept.holders))), None)

    def round_under_way(self, plan: Plan) -> int:
        last = plan.start_round + plan.num_rounds - 1
        return min(self.checkpoint.round + 1, last) if self.checkpoint else plan.start_round

    def record(self, site: str, commit: Commit, plan: Plan) -> None:
        kept = CheckpointRef(
            commit.view, commit.round, commit.digest, (site, commit.second) if commit.second else (site,)
        )
        self.final |= commit.final
        if self.checkpoint is None or kept.round > self.checkpoint.round:
            self.checkpoint = kept
            self.line[kept.view] = kept.round
        if not commit.has_model:
            return
        self.keepers = plan.result_sites
        if not self.trained:
            self.trained, self.last, self.best = True, None, None
        if commit.record and commit.record.previous and commit.record.previous.best:
            self.best = self.last
        if self.last is None or kept.round > self.last.round:
            self.last = kept
        if commit.record and commit.record.best and (self.best is None or kept.round > self.best.round):
            self.best = kept

    def add_holder(self, site: str, view: int, round: int) -> None:
        def with_site(kept: CheckpointRef | None) -> CheckpointRef | None:
            if kept is None or (kept.view, kept.round) != (view, round) or site in kept.holders:
                return kept
            return structs.replace(kept, holders=(*kept.holders, site))

        self.checkpoint, self.last, self.best = map(with_site, (self.checkpoint, self.last, self.best))

    def add_state(self, site: str, saved: StateSaved) -> None:
        committed = self._committed_state(site)
        since = [state for state in self.states.get(site, ()) if not self._on_line(state)]
        since = list(dict.fromkeys([*since, saved]))[-MAX_UNCOMMITTED_STATES:]
        self.states[site] = [committed, *since] if committed else since

    def conclude(self) -> None:
        """The workflow ends with no final commit, so all that the sites did in this view counts."""
        if not self.final:
            self.final, self.line[self.view] = True, WHOLE_VIEW

    def reopen(self) -> None:
        """The job is resumed. It starts new job processes, which count as no restart."""
        self.outcome = None
        self.restarts = {}
        self.processes = {}

    def next_workflow(self) -> None:
        self.finals = list(dict.fromkeys([*self.finals, *self._current()]))
        self.workflow += 1
        self.checkpoint, self.begun, self.final, self.trained = None, False, False, False

    def unwritten(self) -> dict[Which, CheckpointRef]:
        """The checkpoints of the models that the current workflow would write if it ended now."""
        if not (self.trained and self.keepers):
            return {}
        return {which: kept for which, kept in zip(MODELS, (self.last, self.best), strict=True) if kept is not None}

    def models(self) -> dict[str, ModelFile]:
        """The job's latest models. An earlier workflow's file stands until the current one commits its successor."""
        models = dict(self.files)
        for which, kept in self.unwritten().items():
            models[which] = ModelFile(None, self.keepers, kept.round)
        return models

    def lend(self, checkpoints: Iterable[CheckpointRef]) -> None:
        """Have their holders keep these while a download fetches them, however many rounds that takes."""
        self.lent = list(dict.fromkeys([*checkpoints, *self.lent]))[:MAX_LENT]

    def needed(self) -> tuple[tuple[int, int], ...]:
        """The view and round of each checkpoint that its holders must keep."""
        wanted = (*self._current(), *self.pinned, *self.lent, *self.finals)
        return tuple({(kept.view, kept.round): None for kept in wanted})

    def _committed_state(self, site: str) -> StateSaved | None:
        return next(filter(self._on_line, reversed(self.states.get(site, ()))), None)

    def _on_line(self, state: StateSaved) -> bool:
        return state.round <= self.line.get(state.view, -1)

    def _current(self) -> list[CheckpointRef]:
        return [kept for kept in (self.checkpoint, self.last, self.best) if kept is not None]
