"""The engine as a workflow sees it: what `ClientSideController` and `Grid` call, for the length of one view."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..errors import Error, listing, shareable
from ..execution.call_values import PackedValue, copy_for_executor, pack_call_value, value_for_workflow
from ..execution.failed_tasks import has_failed
from ..gate.own_results import OwnResults
from ..gate.private_jobs import not_private
from ..protocol.events import MAX_WARNING, Warned
from ..protocol.messages import CheckpointRef, View
from ..protocol.results import BEST, LAST
from ..storage.local_tensor_files import read_local_tensors
from ..storage.recovery_files import Point
from ..tensors.arrays import Array
from ..tensors.average import RefusedUpdate
from ..tensors.buffers import LARGE
from ..tensors.layout import Layout
from ..tensors.local_tensors import LocalTensors
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Packed, inherit
from ..workflow.client_controller import Topic
from ..workflow.context import derive_seed
from ..workflow.controller_base import AggregationRequest, CommitRequest
from ..workflow.grid import Message
from ..workflow.records import Checkpoint, Round, Score, Total, Update
from .activity import ActivityTracker
from .aggregation import aggregate
from .checkpoints import Checkpoints
from .messenger import Messenger
from .record_checks import checked, record_warnings
from .scores.pooler import Pooler
from .scores.totals import ScoreSummer
from .secure_rounds.secure_steps import SecureSteps
from .shards.float_round import FloatRound
from .shards.integer_round import IntegerRound
from .shards.shared_round import RoundServices
from .shards.spreading import Spreading
from .sums.outbox import Outbox
from .sums.private_input import PrivateInput, checked_terms
from .sums.summer import Summer
from .task_runner import TaskRunner
from .task_state import TaskPosition

GRID_TOPIC = "grid"
"""The topic of a `Grid`'s messages and their replies. No topic of a workflow can clash with it: see `_key`."""


class ViewSession:
    """The implementation of `SiteEngine` and `GridEngine`, made anew for each view.

    It checks what the workflow passes in, keeps track of the current round, and hands each call to the part of the
    engine that does the work. Those parts are private here: the role that made them has its own references.
    """

    def __init__(
        self,
        view: View,
        *,
        messenger: Messenger,
        tracker: ActivityTracker,
        checkpoints: Checkpoints,
        tasks: TaskRunner,
        emit: Callable[[Warned], None],
        share_logs: bool,
        outbox: Outbox,
        sealed: bool,
        floor: int,
        patient_column: str | None = None,
    ) -> None:
        """`sealed` says whether only its receiver can read a message. `floor` is the fewest sites of a secure total."""
        self._floor = floor
        self._patient_column = patient_column
        self._outbox = outbox
        self._view = view
        self._plan = plan = tasks.job.plans[view.workflow]
        self._site = messenger.site
        self._messenger = messenger
        self._tracker = tracker
        self._checkpoints = checkpoints
        self._tasks = tasks
        self._emit = emit
        self._tolerant = plan.min_clients > 0
        # Status reports and errors leave the site, and a job's own workflow may put the site's data in a topic.
        self._is_built_in = type(tasks.job.workflows[plan.index].controller).__module__.startswith("ccwf.")
        self._may_name_topics = self._is_built_in or share_logs
        self._round = view.checkpoint.round + 1 if view.checkpoint else plan.start_round
        self._layout: Layout | None = None  # of the latest model that was built, trained on or committed here
        self._spread_bytes = 0  # the size of the starting model, if it was spread: then all sites know it
        self._averaged_since_commit = False
        self._trains_alone = tasks.job.alone_index(plan.index) is not None
        self._alone_model: Model | None = None  # as `alone_model` has returned it
        # With local tensors, a straggler's score of a round must not overtake its training while that fetches a model.
        self._task_order = asyncio.Lock() if tasks.job.local else nullcontext()
        self.rounds = range(self._round, plan.start_round + plan.num_rounds)
        """The rounds that were not committed yet when the view began."""
        self.pooler = Pooler(
            messenger,
            view.live,
            plan.starter_among(view.live) or view.live[0],
            sealed=sealed,
            leaves_stragglers=tasks.job.workflows[plan.index].controller.leaves_stragglers,
            warn=self._emit_warning,
        )
        self._summer = Summer(
            tasks.job.id,
            plan,
            self.rounds,
            messenger=messenger,
            tracker=tracker,
            checkpoints=checkpoints,
            outbox=outbox,
            offload=tasks.offload,
            sealed=sealed,
            last=view.results.get(LAST),
            on_round=lambda round: self._enter_round(max(round, self._round)),
        )
        self._own_results = OwnResults(guards=plan.secure)
        self._secure: SecureSteps | None = None
        if plan.secure:
            self._secure = SecureSteps(
                plan,
                view.number,
                floor,
                messenger=messenger,
                tracker=tracker,
                tasks=tasks,
                outbox=outbox,
                summer=self._summer,
            )

    def current_round(self) -> int | None:
        """The round that this site works on: that of its last task, or the one after the last commit."""
        if self._view.closing or not self.rounds:
            return None
        return min(self._open_round(), self.rounds[-1])

    def _open_round(self) -> int:
        last_commit = self._messenger.latest_commit
        return max(self._round, 0 if last_commit is None else last_commit + 1)

    def last_active_round(self) -> int | None:
        """The round of this site's last task or commit. What it sends after a commit still belongs to that round."""
        return self._round if self._round in self.rounds and not self._view.closing else None

    # Messages.

    async def send(self, to: Sequence[str], topic: Topic, value: Any) -> None:
        self.require_live(*to)
        name = f"the message{self._on(topic)}"
        self._own_results.refuse_in(value, name)
        await self._messenger.send(to, _key(topic), value, name)

    async def receive(self, topic: Topic, sender: str) -> Any:
        self.require_live(sender)
        self._require_open(topic)
        with self.waiting(f"waiting for {sender}{self._on(topic)}"):
            _, value = await self._messenger.take(_key(topic), sender)
        return value

    async def gather_some(
        self, topic: Topic, senders: Sequence[str], *, enough: int | None, grace: float, timeout: float | None
    ) -> dict[str, Any]:
        self.require_live(*senders)
        self._require_open(topic)
        missing = dict.fromkeys(senders)  # an ordered set
        found = {}
        results = 0  # a task that fails is often the first to answer, and must not cut the others short
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout) as limit:
                while missing:
                    with self.waiting(f"waiting for {next(iter(missing))}{self._on(topic)}"):
                        sender, value = await self._messenger.take(_key(topic), None)
                    if sender in missing:
                        del missing[sender]
                        found[sender] = value
                        if not has_failed(value) and (results := results + 1) == enough:
                            end_of_grace = asyncio.get_running_loop().time() + grace
                            limit.reschedule(min(end_of_grace, limit.when() or math.inf))
        self._messenger.close(_key(topic))  # a late message is dropped, so that its sender can free the model in it
        return {sender: found[sender] for sender in senders if sender in found}

    async def sum(self, label: Topic, arrays: Mapping[str, Any]) -> dict[str, Array]:
        self._refuse_if_private("sum")
        return await self._summer.sum(_key(label, "the label of a sum"), arrays)

    async def private_sum(
        self, label: Topic, name: str, value: Any, shapes: object, clip: object, rho: object, is_ahead: bool
    ) -> dict[str, Array]:
        if not (isinstance(name, str) and name.isidentifier()):
            raise Error("private_sum takes a label, the name of a function, and a value for that function")
        terms = checked_terms(shapes, clip, rho, self._patient_column)
        # All sites must note its models under one round, and some may not have heard of the last commit yet.
        given = await self._value_for_function(name, value, self.rounds.start)

        async def run_function() -> PackedValue:
            with self._tracker.doing("code", "running the function of a private sum"):
                return await self._tasks.sum_of_patients(name, given, self._position(), terms)

        own = PrivateInput(terms, run_function, self._tasks.offload)
        return await self._summer.private_sum(_key(label, "the label of a sum"), own, is_ahead)

    async def sum_scores(self, label: Topic, scores: Mapping[str, Score | None], round: int) -> dict[str, Total | None]:
        def warn(message: str) -> None:
            if self._site == self._view.live[0]:  # all sites find the same
                self._emit_warning(message, None)

        self._refuse_if_private("sum_scores")
        name = _key(label, "the label of a sum")
        floor = self._floor if self._plan.secure else 1
        summer = ScoreSummer(self._summer, name, int(round), sites=len(self._view.live), floor=floor, warn=warn)
        return await summer.run(scores)

    async def pin(self, name: str, text: str) -> bool:
        if not (isinstance(name, str) and isinstance(text, str)):
            raise Error("pin takes a name and a text")
        is_first: bool = await self._tasks.offload(self._outbox.pin, name, text)
        return is_first

    async def push_message(self, id: int, message: Message) -> None:
        value = (id, message.task, message.content, message.ttl)
        await self._messenger.send([message.site], GRID_TOPIC, value, "the content")

    def is_direct(self, site: str) -> bool:
        """Whether messages reach `site` without passing through the server's relay."""
        return self._messenger.is_direct(site)

    # Models and tasks.

    async def starting_model(self) -> Model:
        if not self._trains_alone and (model := await self._result_model(LAST)) is not None:
            return model
        with self._tracker.doing("code", "building the model"):
            first = await self._tasks.initial_model(self._enter_round(self._plan.start_round))
        if self._secure:
            first = await self._secure.first_model(first)
        self._layout = first.layout
        return model_of(first)

    async def spread_starting_model(self) -> Model:
        live = self._view.live
        sender = self._plan.starter_among(live) or live[0]
        spreading = Spreading(self._messenger, live, sender, self._tasks.offload)
        if self._site == sender:
            model = await self._messenger.load(await self.starting_model())
            await spreading.hand_out(model)
            first = model_of(model)
        else:
            with self.waiting(f"waiting for {sender} on the starting model"):
                announcement = await spreading.announcement()
            with self._tracker.doing("transfer", "fetching a model"):
                first = model_of(await spreading.receive(announcement))
        if self._secure:
            await self._secure.compare_starting_models(first)
        self._spread_bytes = first.nbytes
        return first

    async def best_model(self) -> Model | None:
        best = await self._result_model(BEST)
        return model_of(source_of(best), is_best=True) if best is not None and self._tasks.job.local else best

    async def _result_model(self, name: str) -> Model | None:
        checkpoint = self._view.results.get(name)
        return None if checkpoint is None else (await self._checkpoints.fetch(checkpoint)).model

    async def own_model(self) -> Model | None:
        self._refuse_if_private("own_model")
        if self._secure:
            raise Error("a secure job cannot call own_model, since a site's own model shows its update")
        found = await self._tasks.own_model(self._enter_round(self._round))
        return None if found is None else model_of(found)

    async def alone_model(self) -> Model | None:
        if self._alone_model is None and (found := await self._tasks.alone_model(self._position())) is not None:
            self._alone_model = model_of(found)
        return self._alone_model

    async def keep(self, round: int, model: Model, state: Mapping[str, Any], best: bool) -> None:
        position = self._enter_round(round)
        packed = await self._load(model)
        with self._tracker.doing("transfer", "writing its model"):
            await self._tasks.keep(packed, state, position, best)

    async def kept(self) -> Checkpoint | None:
        kept = await self._tasks.kept(self._position())
        return kept and Checkpoint(kept.round, model_of(kept.model), kept.workflow_state)

    async def train(self, model: Model | Mapping[str, Any], round: int) -> Update:
        position = self._enter_round(round)
        async with self._task_order:
            start = await self._load(model)
        with self._tracker.doing("code", "training"):
            secure = self._secure
            outcome = await (secure.train(model, start, position) if secure else self._tasks.train(start, position))
        trained = self._own_results.model_of(outcome.model or start)
        score = outcome.score
        if score.refused is not None and not self._tolerant:
            raise RefusedUpdate(self._site, score.refused)
        return Update(trained, replace(score, seconds=score.seconds | self._tracker.take_seconds()))

    async def evaluate(self, model: Model | Mapping[str, Any], round: int) -> Score | None:
        position = self._enter_round(round)
        digest = b""
        if self._secure:  # at every site, since all must bind their pads to the same models
            digest = await self._secure.note_model(model, await self._messenger.load(model), position.round)
        # A total over the contributors, beside one over more sites, would show the scores of those.
        may_score = not self._plan.secure or self._site in self._plan.contributors
        if not may_score or "evaluate" not in (self._tasks.offered or ()):
            return None
        async with self._task_order:
            scored = await self._messenger.load(model)
        best = self._view.results.get(BEST) if isinstance(model, Model) and model._is_best else None
        with self._tracker.doing("code", "evaluating"):
            if model is self._alone_model:
                return await self._tasks.evaluate_as_alone(scored, position)
            local = None if best is None else await self.local_tensors_at(best)
            score = await self._tasks.evaluate(scored, position, local)
        if self._secure:
            return await self._secure.first_score(score, digest, self._view.results.values(), position.round)
        return score

    async def call(self, name: str, value: Any, round: int, *, has_deadline: bool = False) -> Any:
        if not (isinstance(name, str) and name.isidentifier()):
            raise Error("call takes the name of a function in the job's module, a value and a round")
        position = self._enter_round(round)
        given = await self._value_for_function(name, value, position.round)
        with self._tracker.doing("code", f"running {name if self._may_name_topics else 'a function'}"):
            returned = await self._tasks.call(name, given, position, has_deadline)
        if returned.arrays is not None and returned.arrays.layout.nbytes >= LARGE:
            result = await self._tasks.offload(value_for_workflow, returned)
        else:
            result = value_for_workflow(returned)
        return self._own_results.result_of_call(result)

    async def _value_for_function(self, name: str, value: Any, round: int) -> PackedValue:
        """Take a snapshot of the value, and fetch its models."""
        given = pack_call_value(value, f"the value for {name}", copy_for_executor)
        async with self._task_order:
            models = tuple([await self._messenger.load(model_of(model)) for model in given.models])
        for source, loaded in zip(given.models, models, strict=True):
            if self._secure and not self._own_results.has_made(source):
                await self._secure.note_model(model_of(source), loaded, round)
        return given._replace(models=models)

    async def prepare_local_tensors(self) -> None:
        """Have this site build the first model, if it has no local tensors yet, so that a fault shows at the start."""
        with self._tracker.doing("code", "building the model"):
            await self._tasks.prepare_local_tensors(self._position())

    async def local_tensors_at(self, commit: CheckpointRef) -> LocalTensors:
        """This site's local tensors as they were when the commit's model was scored."""
        point = Point(commit.view, commit.round)
        tasks = self._tasks
        local: LocalTensors | None = await tasks.offload(read_local_tensors, tasks.directory, point, self._view.line)
        if local is not None:
            return local
        first = await tasks.first_local_tensors(self._position())
        message = f"it has no local tensors from round {commit.round}, so that round's model has their first values"
        self._emit_warning(message, self._site)
        return first

    # Closing a round.

    async def aggregate(self, request: AggregationRequest) -> tuple[Model, dict[str, Score], Model | None]:
        if self._secure:
            raise Error("a secure job cannot call aggregate, which takes each site's update. Use aggregate_in_shards")
        self.require_live(*request.updates)
        with self._tracker.doing("transfer", "averaging"):
            mean, contributors, state = await aggregate(
                request,
                site_order=self._view.live,
                tolerant=self._tolerant,
                load=self._load,
                offload=self._tasks.offload,
                warn=self.warn,
            )
        self._layout = mean.layout
        self._averaged_since_commit = True
        return model_of(mean), contributors, None if state is None else model_of(state)

    async def aggregate_in_shards(
        self, request: AggregationRequest, owners: Sequence[str]
    ) -> tuple[Model, dict[str, Score], Model | None]:
        self.require_live(*owners)
        if not owners or not all(isinstance(update, Update) for update in request.updates.values()):
            raise Error("aggregate_in_shards takes this site's update or None, and a list of at least one owner")
        services = RoundServices(
            messenger=self._messenger,
            tracker=self._tracker,
            agreed=self._checkpoints.agreed,
            tolerant=self._tolerant,
            model_bytes=self._spread_bytes,
            load=self._load,
            offload=self._tasks.offload,
            warn=self.warn,
        )
        if self._secure:
            mean, contributors, state = await self._secure.average(request, owners, services, self._open_round())
        else:
            kind = FloatRound if request.bits is None else IntegerRound
            mean, contributors, state = await kind(request, owners, self._view.live, services).run()
        self._layout = mean.layout
        self._averaged_since_commit = True
        return model_of(mean), contributors, None if state is None else model_of(state)

    async def pool(self, scores: Mapping[str, Score]) -> dict[str, Score]:
        self.require_live(*scores)
        if self._plan.secure:
            raise Error("a secure job cannot pool, since that takes each site's score. Use sum_scores")
        if not all(isinstance(score, Score) for score in scores.values()):
            raise Error("pool takes a dict from sites to their scores")
        return await self.pooler.pool(scores)

    async def commit(self, request: CommitRequest) -> None:
        if not self._checkpoints.may_commit:
            raise Error("a workflow commits in `sub_flow` if it sets aggregates_on_server, and at the sites if not")
        if request.round not in self.rounds:
            given = request.round if isinstance(request.round, Integral) else f"<{type(request.round).__name__}>"
            raise Error(f"cannot commit round {given}: those left are {self.rounds.start} to {self.rounds.stop - 1}")
        self._own_results.refuse_in((request.model, request.state, request.output), "the commit")
        self._round = round = int(request.round)
        record = checked(request.record, self._view.live, self._plan)
        if isinstance(record, Round):
            self.require_live(*record.contributors, *record.scores)
            if record.best is not None and (request.model is None or not record._has_metric(record.best)):
                raise Error(f"a round that is best by {record.best!r} needs a model, and scores with that metric")
        record = await self.pooler.pool_record(record)
        for message, site in record_warnings(record):
            self._emit_warning(message, site)
        model = None if request.model is None else model_of(await self._load(request.model))
        if self._secure and model is not None:
            await self._secure.agree_on_commit(await self._messenger.load(model), round)
        averaged_here = self._averaged_since_commit
        self._averaged_since_commit = False
        await self._checkpoints.commit(
            request._replace(round=round, model=model, record=record), averaged_here=averaged_here
        )

    async def answer_proposals(self) -> None:
        """In a secure job, compare with all sites each model that another is about to commit, until cancelled."""
        if self._secure:
            await self._secure.answer_proposals()

    # The rest.

    def warn(self, message: str, site: str | None) -> None:
        if not isinstance(message, str) or not (site is None or site in self._plan.members):
            raise Error("warn takes a message, and the name of the participant that it is about, or None")
        message = message[:MAX_WARNING].encode(errors="replace").decode()
        if self._secure and (site is not None or not self._is_built_in):  # its text may hold one site's figures
            about = "" if site in (None, self._site) else f"{site}: "
            self._tasks.warn_as_code(Warned(self._site, self._plan.name, self.current_round(), about + message))
        else:
            self._emit_warning(message, site)

    def seed_for(self, *labels: str | int) -> int:
        return derive_seed(self._tasks.job.seed, self._plan.name, *labels)

    def waiting(self, action: str) -> AbstractContextManager[None]:
        return self._tracker.doing("wait", action)

    def require_live(self, *sites: str) -> None:
        if strangers := [repr(site) for site in sites if site not in self._view.members]:
            problem = "is not one of the workflow's live sites, which are in `self.sites`"
            raise shareable(Error(f"{listing(strangers)} {problem}"), f"a site that it names {problem}")

    def _refuse_if_private(self, method: str) -> None:
        """The gate refuses the tasks that a private job cannot have. These methods would not reach it."""
        if self._plan.privacy is not None:
            raise not_private(method)

    def _require_open(self, topic: Topic) -> None:
        if self._messenger.is_closed(_key(topic)):
            problem = (
                "was closed by a gather with `enough` or `timeout`, so nothing more can come on it. "
                "Use a new topic each time, such as one with the round in it"
            )
            raise shareable(Error(f"the topic {topic!r} {problem}"), f"a topic {problem}")

    def _emit_warning(self, message: str, site: str | None) -> None:
        """Send a warning to the server, whose `WarningFilter` drops repeats."""
        self._emit(Warned(site, self._plan.name, self.current_round(), message))

    def _on(self, topic: Topic) -> str:
        """The words that name `topic` in a status report or an error, if it may leave the site."""
        return f" on {topic!r}" if self._may_name_topics else ""

    async def _load(self, model: Model | Mapping[str, Any]) -> Packed:
        """Fetch a model. One that the workflow computed as a dict gets back the last model's buffers and ties."""
        loaded = inherit(await self._messenger.load(model), self._layout)
        self._layout = loaded.layout
        return await self._tasks.known_parts.split_if_known(loaded)

    def _enter_round(self, round: int) -> TaskPosition:
        """Make `round` the current round, and return the position of a task in it."""
        self._round = int(round)
        return self._position()

    def _position(self) -> TaskPosition:
        view = self._view
        return TaskPosition(
            workflow=view.workflow,
            view=view.number,
            line=view.line,
            round=self._round,
            saved=view.states.get(self._site),
        )


def _key(topic: Topic, what: str = "a topic") -> str:
    """A workflow's topic as it is sent: the repr of a tuple, which none of the engine's own topics is."""
    parts = topic if isinstance(topic, tuple) else (topic,)
    if not all(isinstance(part, (str, int, Integral)) for part in parts):
        rule = f"{what} is text, a whole number, or a tuple of these"
        raise shareable(Error(f"{rule}, and not {topic!r}"), rule)
    return repr(tuple(str(part) if isinstance(part, str) else int(part) for part in parts))
