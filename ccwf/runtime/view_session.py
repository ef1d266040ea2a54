"""One site's part in one view: all that `ClientSideController` can ask of the engine."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..codec import encode
from ..errors import Error, listing, shareable
from ..execution.disclosure import Disclosure
from ..protocol.events import MAX_WARNING, Warned
from ..protocol.messages import Commit, View
from ..protocol.pieces import MAX_RECORD
from ..protocol.plan import Plan
from ..tensors.average import RefusedUpdate
from ..tensors.layout import Layout
from ..tensors.model import Model, model_of
from ..tensors.packed import Packed, inherit
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.client_controller import Topic
from ..workflow.records import Evaluations, Round, Score, Update
from ..workflow.strategy import Strategy
from ..workflow.value_codec import to_bytes
from .activity import ActivityTracker
from .aggregation import aggregate, check_same_tensors
from .checkpoints import Checkpoints
from .messenger import Messenger
from .record_checks import checked, record_warnings, weight_warnings
from .strategy_rule import make_stepper
from .task_runner import TaskRunner
from .task_state import TaskPosition


class ViewSession:
    def __init__(
        self,
        plan: Plan,
        view: View,
        post: Messenger,
        tracker: ActivityTracker,
        checkpoints: Checkpoints,
        tasks: TaskRunner,
        emit: Callable[[Commit | Warned], None],
        disclosure: Disclosure,
    ) -> None:
        self.plan, self.view, self.site, self.seed = plan, view, post.site, tasks.job.seed
        self.post, self.tracker, self.checkpoints = post, tracker, checkpoints
        self._tasks, self._emit = tasks, emit
        # A job's own workflow may make its topics of anything, and status reports and errors leave the site.
        built_in = type(tasks.job.workflows[plan.index].controller).__module__.startswith("ccwf.")
        self._names_topics = built_in or disclosure.share_logs
        first = view.checkpoint.round + 1 if view.checkpoint else plan.start_round
        self.rounds = range(first, plan.start_round + plan.num_rounds)
        self._round = first
        self._layout: Layout | None = None  # of the latest model that was built, trained on or committed here
        self._warned: set[tuple[str, str | None]] = set()
        tracker.round = self.round

    def round(self) -> int | None:
        """The round that this site works on: that of its last task, or the one after the last commit."""
        if self.view.closing or not self.rounds:
            return None
        return min(max(self._round, 0 if self.post.after is None else self.post.after + 1), self.rounds[-1])

    async def send(self, to: Sequence[str], topic: Topic, value: Any) -> None:
        self.require_live(*to)
        await self.post.send(to, _key(topic), value, f"the message{self._on(topic)}")

    async def receive(self, topic: Topic, sender: str) -> Any:
        self.require_live(sender)
        self._require_open(topic)
        with self.tracker.doing("wait", f"waiting for {sender}{self._on(topic)}"):
            return (await self.post.take(_key(topic), sender))[1]

    async def gather_some(
        self, topic: Topic, senders: Sequence[str], enough: int, grace: float, timeout: float | None
    ) -> dict[str, Any]:
        self.require_live(*senders)
        self._require_open(topic)
        missing, found, loop = dict.fromkeys(senders), {}, asyncio.get_running_loop()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout) as limit:
                while missing:
                    with self.tracker.doing("wait", f"waiting for {next(iter(missing))}{self._on(topic)}"):
                        sender, value = await self.post.take(_key(topic), None)
                    if missing.pop(sender, True) is None:
                        found[sender] = value
                        if len(found) == enough:
                            limit.reschedule(min(loop.time() + grace, limit.when() or math.inf))
        self.post.close(_key(topic))  # what comes late is dropped, and its sender lets go of it
        return {sender: found[sender] for sender in senders if sender in found}

    async def starting_model(self) -> Model:
        if self.view.last is not None and (model := (await self.checkpoints.fetch(self.view.last)).model):
            return model
        with self.tracker.doing("code", "building the model"):
            first = await self._tasks.initial_model(self._moment(self.plan.start_round))
        self._layout = first.layout
        return model_of(first)

    async def best_model(self) -> Model | None:
        return (await self.checkpoints.fetch(self.view.best)).model if self.view.best else None

    async def own_model(self) -> Model | None:
        found = await self._tasks.own_model(self._moment(self._round))
        return None if found is None else model_of(found)

    async def train(self, model: Model | Mapping[str, Any], round: int) -> Update:
        moment, start = self._moment(round), await self._load(model)
        with self.tracker.doing("code", "training"):
            trained, score = await self._tasks.train(start, moment)
        if score.refused is not None and not self.plan.min_clients:
            raise RefusedUpdate(self.site, score.refused)
        return Update(model_of(trained), replace(score, seconds=score.seconds | self.tracker.take_seconds()))

    async def evaluate(self, model: Model | Mapping[str, Any], round: int) -> Score | None:
        moment = self._moment(round)
        if "evaluate" not in (self._tasks.offered or ()):
            return None
        scored = await self.post.load(model)
        with self.tracker.doing("code", "evaluating"):
            return await self._tasks.evaluate(scored, moment)

    async def finish_scripts(self) -> None:
        """At the end of this site's last workflow, wait for what follows its scripts' loops."""
        later = self._tasks.job.plans[self.plan.index + 1 :]
        if not self._tasks.runs_scripts or any(self.site in plan.members for plan in later):
            return
        last_round = self.plan.start_round + self.plan.num_rounds - 1
        async with asyncio.TaskGroup() as group:
            reporting = group.create_task(self._report_progress())
            with self.tracker.doing("code", "finishing its script"):
                finished = await self._tasks.finish(self._moment(last_round))
            reporting.cancel()
        if not finished:
            message = "its script was stopped in a task that the job had left behind, before what follows its loop"
            self._emit(Warned(self.site, self.plan.name, None, message))

    async def _report_progress(self) -> None:
        """Keep `progress_timeout` from ending a wait that has a limit of its own."""
        while True:
            await asyncio.sleep(self.plan.progress_timeout / 4)
            self.tracker.touch()

    async def aggregate(
        self,
        updates: Mapping[str, Update],
        model: Model | None,
        strategy: Strategy | None,
        state: Model | None,
        clip_norm: float | None,
        site_weights: Mapping[str, float] | None,
    ) -> tuple[Model, dict[str, Score], Model | None]:
        self.require_live(*updates)
        base = stepper = None
        if strategy is not None or clip_norm is not None:
            if model is None:
                raise Error("a strategy and clip_norm need the model that the round started from")
            base = await self._load(model)
            old_state = await self.post.load(state) if state else None
            stepper = make_stepper(strategy, base, old_state, clips=clip_norm is not None)
        ordered = {site: updates[site] for site in self.view.live if site in updates}
        given = {site: update.score for site, update in ordered.items()}
        for message, site in weight_warnings(given, site_weights or {}):
            self._warn_once(message, site)
        tolerant, offload = self.plan.min_clients > 0, self._tasks.offload
        with self.tracker.doing("transfer", "averaging"):
            mean, scores = await aggregate(ordered, tolerant, offload, base, stepper, clip_norm, site_weights)
        self._layout = mean.layout
        return model_of(mean), scores, model_of(stepper.state()) if stepper else None

    async def commit(
        self,
        round: int,
        model: Model | Mapping[str, Any] | None,
        record: Round | Evaluations,
        state: Mapping[str, Any],
        final: bool,
    ) -> None:
        if self.plan.on_server == (self.site in self.view.members):
            raise Error("a workflow commits in `sub_flow` if it sets aggregates_on_server, and at the sites if not")
        if round not in self.rounds:
            given = round if isinstance(round, Integral) else f"<{type(round).__name__}>"
            raise Error(f"cannot commit round {given}: those left are {self.rounds.start} to {self.rounds.stop - 1}")
        self._round = round = int(round)
        if isinstance(record, Round) and not self.plan.min_clients:
            check_same_tensors(record.contributors)
        record = checked(record, self.view.live)
        if isinstance(record, Round):
            self.require_live(*record.contributors, *record.scores)
            if record.best is not None and (model is None or record.best not in record.metrics):
                raise Error(f"a round that is best by {record.best!r} needs a model, and scores with that metric")
        if len(encode(record)) > MAX_RECORD:
            raise Error(f"a commit's record takes at most {MAX_RECORD >> 20} MiB. Report fewer metrics")
        for message, site in record_warnings(record):
            self._warn_once(message, site)
        committed = None if model is None else model_of(await self._load(model))
        body, sources = to_bytes((committed, state), "the committed state")
        stored = SnapshotFile(body, [await self.post.load(model_of(source)) for source in sources])
        await self.checkpoints.settled(self.post.after)  # so writing never falls more than one round behind
        entry = record if isinstance(record, Round) else None
        evaluations = record if isinstance(record, Evaluations) else None
        commit = Commit(self.view.number, round, model is not None, bool(final), entry, evaluations)
        await self.checkpoints.begin(commit, stored, "" if self.plan.on_server else self._second(entry), self._emit)
        self.post.note_commit(round)
        if final:
            with self.tracker.doing("wait", f"waiting for the checkpoint of round {round}"):
                await asyncio.Event().wait()

    def warn(self, message: str, site: str | None) -> None:
        if not isinstance(message, str) or not (site is None or site in self.plan.members):
            raise Error("warn takes a message, and the name of the participant that it is about, or None")
        self._warn_once(message[:MAX_WARNING].encode(errors="replace").decode(), site)

    def _warn_once(self, message: str, site: str | None) -> None:
        if (message, site) not in self._warned:
            self._warned.add((message, site))
            self._emit(Warned(site, self.plan.name, self.round(), message))

    def require_live(self, *sites: str) -> None:
        if strangers := [repr(site) for site in sites if site not in self.view.members]:
            problem = "is not one of the workflow's live sites, which are in `self.sites`"
            raise shareable(Error(f"{listing(strangers)} {problem}"), f"a site that it names {problem}")

    def _require_open(self, topic: Topic) -> None:
        if self.post.is_closed(_key(topic)):
            problem = (
                "was closed by a gather with `enough` or `timeout`, so nothing more can come on it. "
                "Use a new topic each time, such as one with the round in it"
            )
            raise shareable(Error(f"the topic {topic!r} {problem}"), f"a topic {problem}")

    def _second(self, record: Round | None) -> str:
        """The site for a checkpoint's other copy: a neighbour, unless it has just been a straggler.

        In a cycle the next site fetches the model anyway. Where sites take turns to aggregate, it is the busiest.
        """
        live, own = self.view.live, self.view.live.index(self.site)
        others = [*live[own + 1 :], *live[:own]]
        if record is None:
            return others[0]
        if record.aggregator is not None:
            others.reverse()
        return min(others, key=lambda site: (site in record.absent, site not in record.scores))

    def _on(self, topic: Topic) -> str:
        return f" on {topic!r}" if self._names_topics else ""

    async def _load(self, model: Model | Mapping[str, Any]) -> Packed:
        loaded = inherit(await self.post.load(model), self._layout)
        self._layout = loaded.layout
        return loaded

    def _moment(self, round: int) -> TaskPosition:
        self._round = int(round)
        return TaskPosition(
            self.plan.index, self.view.number, self.view.line, self._round, self.view.states.get(self.site)
        )


def _key(topic: Topic) -> str:
    parts = topic if isinstance(topic, tuple) else (topic,)
    if not all(isinstance(part, str | Integral) for part in parts):
        rule = "a topic is text, a whole number, or a tuple of these"
        raise shareable(Error(f"{rule}, and not {topic!r}"), rule)
    return repr(tuple(str(part) if isinstance(part, str) else int(part) for part in parts))
