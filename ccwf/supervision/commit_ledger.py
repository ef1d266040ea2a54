"""All that the server must remember of a job in order to go on with it. It is stored before it is acted on."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from msgspec import Struct, structs

from ..errors import listing
from ..protocol.events import JobFinished, ModelFile
from ..protocol.messages import CheckpointRef, Commit, Reopening, StateSaved, View
from ..protocol.plan import Plan
from ..protocol.results import is_output, replaced_names
from .result_rules import needed_to_run, results_after
from .waiting.rules import SiteWait
from .workflow_end import EndCause, WorkflowEnd

WHOLE_VIEW = 2**62  # in `CommitLedger.line`: a round beyond any other, so that all work of that view counts
MIN_KEPT_FOR_DOWNLOADS = 4  # checkpoints; more if the results of two downloads need more
MAX_UNCOMMITTED_STATES = 4  # that are remembered for one site, which is at most two rounds ahead of the commits

Holds: TypeAlias = Callable[[str], bool]
"""Whether a site could hand over its checkpoints now."""


class CommitLedger(Struct, kw_only=True, forbid_unknown_fields=True):
    """The server's record of one job's progress: what is committed, who holds it, and which commits are its results.

    It only names checkpoints, whose contents stay at the sites. The job store holds it under these field names, so a
    change of them needs a step in `job_store/migration.py`.
    """

    epoch: int = 0
    """Rises whenever a server takes the job up or ends its wait, so that no number of a task or session comes twice."""
    workflow: int = 0
    """The index of the current workflow."""
    view: int = 0
    """The number of the current view."""
    line: dict[int, int] = {}
    """The line of committed work: for each view, the last round that was committed in it.

    What a site did in a later round of that view is "off the line": it never counts, and its files are deleted.
    """
    checkpoint: CheckpointRef | None = None
    """The current workflow's latest commit, from which a new view goes on."""
    begun: bool = False
    """Whether the current workflow has had a view."""
    final: bool = False
    """Whether the current workflow's work is over, so that only its closing view is left."""
    results: dict[str, CheckpointRef] = {}
    """The job's results so far, by name. Some may come from earlier workflows."""
    produced: tuple[str, ...] = ()
    """The names of the `results` that the current workflow has committed, and that its closing view will write."""
    result_sites: tuple[str, ...] = ()
    """The result sites of the latest workflow that produced a result."""
    files: dict[str, ModelFile] = {}
    """The results that closing views have written as files, by name."""
    kept_for_view: list[CheckpointRef] = []
    """The checkpoints that the current view began with. A slow site may fetch them after later commits."""
    kept_for_downloads: list[CheckpointRef] = []
    """The checkpoints that the latest downloads began with, newest first."""
    kept_from_earlier: list[CheckpointRef] = []
    """The checkpoints that earlier workflows ended with. They stay until the job is deleted."""
    restarts: dict[str, int] = {}
    """How often each site, or the server, has interrupted the workflow since the last commit that it had part in."""
    processes: dict[str, bytes] = {}
    """The id of each site's job process, by which a restarted server sees that a site has restarted too."""
    states: dict[str, list[StateSaved]] = {}
    """For each site, its last `ctx.state` in committed work, and those since."""
    wait: SiteWait | None = None
    """The job's waiting for sites since its last commit, if it has had to wait."""
    stopping: bool = False
    """Whether an admin has asked for the training to end at its next commit, and that has yet to happen."""
    cause: EndCause = EndCause.ALL_ROUNDS
    """Why the current workflow has ended, if it ends with its latest commit."""
    ends: dict[int, WorkflowEnd] = {}
    """How each earlier workflow has ended, by its index, unless it made no commit or ended under release 0.1.0."""
    reopened: tuple[Reopening, ...] = ()
    files_before_reopening: dict[str, ModelFile] = {}
    """They stay the job's results until the reopened workflow commits, so that a resume that fails costs no model."""
    outcome: JobFinished | None = None
    """How the job ended, or None while it has not."""

    @property
    def is_waiting(self) -> bool:
        """Whether the job has stopped to wait for sites, and has not gone on since."""
        return self.wait is not None and self.wait.is_on

    @property
    def completed(self) -> bool:
        return self.outcome is not None and self.outcome.failure is None

    def begin_view(self, workflow: int, live: Collection[str], holds: Holds, *, closing: bool) -> View:
        """The next view. It names only those holders of a checkpoint that can hand it over."""

        def reachable(checkpoint: CheckpointRef) -> CheckpointRef:
            return structs.replace(checkpoint, holders=tuple(filter(holds, checkpoint.holders)))

        self.view += 1
        self.begun = True
        self.kept_for_view = self.current()
        results = self.produced_results() if closing else self.results
        ends = [end.checkpoint for index in range(workflow + 1) if (end := self.end_of(index))]
        return View(
            number=self.view,
            workflow=workflow,
            live=tuple(live),
            checkpoint=None if closing or self.checkpoint is None else reachable(self.checkpoint),
            results={name: reachable(checkpoint) for name, checkpoint in results.items()},
            closing=closing,
            line=dict(self.line),
            needed=self.needed(),
            states={site: saved for site in live if (saved := self._committed_state(site))},
            stopping=self.stopping,
            ends=tuple((checkpoint.view, checkpoint.round) for checkpoint in ends),
            reopened=self.reopened,
        )

    def wanted(self, plan: Plan, *, closing: bool) -> list[CheckpointRef]:
        """The checkpoints that the next view cannot do without."""
        if closing:
            return list(self.produced_results().values()) if plan.result_sites else []
        latest = [self.checkpoint] if self.checkpoint else []
        return latest + needed_to_run(self.results, plan.index)

    def unreachable(self, plan: Plan, holds: Holds, *, closing: bool) -> CheckpointRef | None:
        """A checkpoint that the next view needs and that no holder can hand over, if there is one."""
        for checkpoint in self.wanted(plan, closing=closing):
            if not any(map(holds, checkpoint.holders)):
                return checkpoint
        return None

    def round_under_way(self, plan: Plan) -> int:
        last_round = plan.start_round + plan.num_rounds - 1
        return min(self.checkpoint.round + 1, last_round) if self.checkpoint else plan.start_round

    def record(self, site: str, commit: Commit, plan: Plan) -> None:
        """Enter a commit that `site` has made in the current view."""
        holders = (site, commit.second) if commit.second else (site,)
        checkpoint = CheckpointRef(commit.view, commit.round, commit.digest, holders)
        self.wait = None
        self.files_before_reopening = {}
        is_last_round = commit.round + 1 == plan.start_round + plan.num_rounds
        self.final |= commit.final
        trains = commit.has_model or bool(commit.record and commit.record.alone)
        if trains and (commit.final or is_last_round):
            self.stopping = False
        if self.checkpoint is None or checkpoint.round > self.checkpoint.round:
            self.checkpoint = checkpoint
            self.line[checkpoint.view] = checkpoint.round
            early = EndCause.STOPPED if commit.stopped else EndCause.OWN_CHOICE
            self.cause = EndCause.ALL_ROUNDS if is_last_round else early
        if produced := results_after(commit, checkpoint, self.produced_results(), plan.index):
            for name in replaced_names(produced):
                self.results.pop(name, None)
            self.results |= produced
            self.produced = tuple(produced)
            self.result_sites = plan.result_sites

    def add_holder(self, site: str, view: int, round: int) -> None:
        """Note that `site` has taken a copy of the checkpoint of that view and round."""

        def with_site(checkpoint: CheckpointRef) -> CheckpointRef:
            if (checkpoint.view, checkpoint.round) != (view, round) or site in checkpoint.holders:
                return checkpoint
            return structs.replace(checkpoint, holders=(*checkpoint.holders, site))

        if self.checkpoint is not None:
            self.checkpoint = with_site(self.checkpoint)
        self.results = {name: with_site(checkpoint) for name, checkpoint in self.results.items()}

    def add_state(self, site: str, saved: StateSaved) -> None:
        """Note that `site` has written its `ctx.state`. That counts only once its round is committed."""
        committed = self._committed_state(site)
        since = [state for state in self.states.get(site, ()) if not self._on_line(state)]
        since = list(dict.fromkeys([*since, saved]))[-MAX_UNCOMMITTED_STATES:]
        self.states[site] = [committed, *since] if committed else since

    def add_setback(self, site: str) -> int:
        """Count that `site` has interrupted the workflow, and return its count."""
        self.restarts[site] = self.restarts.get(site, 0) + 1
        return self.restarts[site]

    def conclude(self) -> None:
        """End a workflow that made no final commit. All that the sites did in the current view then counts."""
        self.files_before_reopening = {}
        if not self.final:
            self.final = True
            self.line[self.view] = WHOLE_VIEW

    def end_wait(self) -> None:
        """Prepare a waiting job's next try. Its setbacks count anew, since `wait.until` bounds the tries."""
        assert self.wait is not None
        self.wait = structs.replace(self.wait, is_on=False)
        self.epoch += 1
        self.restarts = {}

    def reopen(self) -> None:
        """Prepare a resumed job. It starts new job processes, which count as no restart."""
        self.outcome = None
        self.wait = None
        self.stopping = False
        self.restarts = {}
        self.processes = {}

    def cut_short(self) -> None:
        """End the current workflow with its latest commit."""
        self.final = True
        self.cause = EndCause.CUT_SHORT

    def end_of(self, workflow: int) -> WorkflowEnd | None:
        """How that workflow has ended, if it has and it can be reopened."""
        if workflow != self.workflow or not self.final or self.checkpoint is None:
            return self.ends.get(workflow)
        return WorkflowEnd(
            cause=self.cause,
            checkpoint=self.checkpoint,
            results=dict(self.results),
            produced=self.produced,
            result_sites=self.result_sites,
            kept_from_earlier=list(self.kept_from_earlier),
            states=dict(self.states),
        )

    def go_back_to(self, workflow: int) -> int:
        """Reopen a workflow at its last commit, and return its next round. Nothing that came after that counts."""
        end = self.end_of(workflow)
        assert end is not None
        last = end.checkpoint
        later_results = self.results
        self.files_before_reopening = {} if self.unwritten() else self.models()
        self.workflow = workflow
        self.line = {view: round for view, round in self.line.items() if view < last.view} | {last.view: last.round}
        self.checkpoint = last
        self.begun = True
        self.final = False
        self.results = dict(end.results)
        self.produced = end.produced
        self.result_sites = end.result_sites
        self.kept_from_earlier = list(end.kept_from_earlier)
        self.states = dict(end.states)
        self.ends = {index: earlier for index, earlier in self.ends.items() if index < workflow}
        self.reopened += (Reopening(workflow, last.round + 1),)
        for copied in later_results.values():
            for site in copied.holders:
                self.add_holder(site, copied.view, copied.round)
        self.files = {
            name: file for name, file in self.files.items() if self.results.get(name) == later_results.get(name)
        }
        return last.round + 1

    def next_workflow(self) -> None:
        if end := self.end_of(self.workflow):
            self.ends[self.workflow] = end
        self.kept_from_earlier = list(dict.fromkeys([*self.kept_from_earlier, *self.current()]))
        self.workflow += 1
        self.wait = None
        self.restarts = {}
        self.checkpoint = None
        self.begun = False
        self.final = False
        self.produced = ()

    def produced_results(self) -> dict[str, CheckpointRef]:
        """The results that the current workflow has committed."""
        return {name: self.results[name] for name in self.produced}

    def forget_replaced_files(self) -> None:
        """Drop the record of the files that the current workflow's closing view is about to replace or remove."""
        for name in replaced_names(self.produced):
            self.files.pop(name, None)

    def record_files(self, written: Mapping[str, Mapping[str, str]]) -> str | None:
        """Enter a closing view's files, from each site's digests by name. Returns the fault if the sites differ."""
        for name, checkpoint in self.produced_results().items():
            digests = {site: files[name] for site, files in written.items() if name in files}
            if len(set(digests.values())) > 1:
                what = "outputs" if is_output(name) else f"{name} models"
                return f"the sites wrote different {what}: {listing(list(digests))}"
            if digests:
                (digest,) = set(digests.values())
                self.files[name] = ModelFile(None, tuple(digests), checkpoint.round, digest)
        return None

    def unwritten(self) -> dict[str, CheckpointRef]:
        """The results that the current workflow would write as files if it ended now."""
        return self.produced_results() if self.result_sites and not self.files_before_reopening else {}

    def models(self) -> dict[str, ModelFile]:
        """The job's latest results. An earlier workflow's file stands until the current one commits its successor."""
        models = dict(self.files_before_reopening or self.files)
        for name, checkpoint in self.unwritten().items():
            models[name] = ModelFile(None, self.result_sites, checkpoint.round)
        return models

    def keep_for_download(self, checkpoints: Iterable[CheckpointRef]) -> None:
        """Have their holders keep these while a download fetches them, however many rounds that takes."""
        limit = max(MIN_KEPT_FOR_DOWNLOADS, 2 * len(self.results))
        self.kept_for_downloads = list(dict.fromkeys([*checkpoints, *self.kept_for_downloads]))[:limit]

    def current(self) -> list[CheckpointRef]:
        """The checkpoints that the job depends on now: its latest commit, and its results."""
        latest = [self.checkpoint] if self.checkpoint else []
        return [*latest, *self.results.values()]

    def needed(self) -> tuple[tuple[int, int], ...]:
        """The view and round of each checkpoint that its holders must keep."""
        checkpoints = (*self.current(), *self.kept_for_view, *self.kept_for_downloads, *self.kept_from_earlier)
        return tuple(dict.fromkeys((checkpoint.view, checkpoint.round) for checkpoint in checkpoints))

    def _committed_state(self, site: str) -> StateSaved | None:
        return next(filter(self._on_line, reversed(self.states.get(site, ()))), None)

    def _on_line(self, state: StateSaved) -> bool:
        return state.round <= self.line.get(state.view, -1)
