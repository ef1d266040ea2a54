"""One site's part in one view: all that `ClientSideController` can ask of the engine."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from ..errors import Error
from ..tensors.average import RefusedUpdate, Term, average
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Packed
from ..trust.credentials import SERVER
from ..trust.encoding import decode, encode
from ..wire.peers import Peers
from .activity import Tracker
from .client import Topic
from .plan import Plan
from .protocol import Commit, FromWorker, Kept, View
from .records import Checkpoint, Evaluations, Round, Score, Update
from .tasks import Tasks
from .values import from_bytes, to_bytes

NO_EXAMPLES = "no site had any examples to train on in this round"
_FETCH = "fetch"  # a workflow's own topics are reprs, so they are quoted and never clash with the engine's


@dataclass
class Holdings:
    """What a site keeps from view to view."""

    commits: dict[Kept, tuple[Packed | None, bytes, list[Packed]]] = field(default_factory=dict)
    own_model: Model | None = None
    """The last one that it trained, if a later workflow may ask for it."""


class Session:
    def __init__(
        self,
        plan: Plan,
        view: View,
        peers: Peers,
        tasks: Tasks,
        holdings: Holdings,
        emit: Callable[[FromWorker], None],
        weights_to_server: bool,
    ) -> None:
        self.plan, self.view, self.site, self.seed = plan, view, peers.site, tasks.job.seed
        self._peers, self._tasks, self._holdings, self._emit = peers, tasks, holdings, emit
        self._weights_to_server = weights_to_server
        self._live = frozenset(view.live)
        self.own_model = holdings.own_model
        self.tracker = Tracker(view.number, emit)
        first = view.checkpoint.round + 1 if view.checkpoint else plan.start_round
        self.rounds = range(first, plan.start_round + plan.num_rounds)
        self.tracker.round = first if self.rounds and not view.closing else None
        self._after: int | None = None  # the latest commit of this view that is known here
        self._fetches = itertools.count()

    async def send(self, to: Sequence[str], topic: Topic, value: Any) -> None:
        self.require_live(*to)
        await self.post(to, _key(topic), value, f"the message on {topic!r}")

    async def receive(self, topic: Topic, sender: str | None) -> Any:
        self.require_live(*[sender] if sender is not None else [])
        with self.tracker.doing("wait", f"waiting for {sender or 'any site'} on {topic!r}"):
            while True:
                found, value = await self.take(_key(topic), sender)
                if found in self._live:
                    return value

    async def post(self, to: Sequence[str], topic: str, value: Any, name: str) -> None:
        body, sources = to_bytes(value, name)
        if sources and SERVER in to and not self._weights_to_server:
            raise Error("this site's policy does not let arrays or models go to the server")
        models = [await self.load(model_of(source)) for source in sources] if to else []
        for site in to:
            self._peers.send(site, topic, encode((self._after, body)), models)

    async def take(self, topic: str, sender: str | None) -> tuple[str, Any]:
        letter = await self._peers.receive(topic, sender)
        after, body = decode(letter.body, tuple[int | None, bytes])
        if after is not None:
            self._note_commit(after)
        return letter.sender, await from_bytes(body, letter.models)

    async def load(self, model: Model | Mapping[str, Any]) -> Packed:
        source = source_of(model)
        if isinstance(source, Packed):
            return source
        with self.tracker.doing("transfer", "fetching a model"):
            return await source.load()

    async def starting_model(self) -> Model:
        if self.view.last is not None and (model := (await self.fetch(self.view.last)).model):
            return model
        with self.tracker.doing("code", "building the model"):
            return model_of(await self._tasks.initial_model(self.plan.name, self.plan.start_round))

    async def best_model(self) -> Model | None:
        return (await self.fetch(self.view.best)).model if self.view.best else None

    async def train(self, model: Model | Mapping[str, Any], round: int) -> Update:
        self.tracker.round = round
        start = await self.load(model)
        with self.tracker.doing("code", "training"):
            trained, score = await self._tasks.train(start, self.plan.name, round)
        if score.refused is not None and not self.plan.min_clients:
            raise RefusedUpdate(self.site, score.refused)
        update = Update(model_of(trained), replace(score, seconds=score.seconds | self.tracker.take_seconds()))
        if score.examples and self.plan.index + 1 < len(self._tasks.job.workflows):
            self._holdings.own_model = update.model
        return update

    async def evaluate(self, model: Model | Mapping[str, Any], round: int) -> Score | None:
        self.tracker.round = round
        if "evaluate" not in (self._tasks.offered or ()):
            return None
        scored = await self.load(model)
        with self.tracker.doing("code", "evaluating"):
            return await self._tasks.evaluate(scored, self.plan.name, round)

    async def average(self, updates: Mapping[str, Update]) -> tuple[Model, dict[str, Score]]:
        self.require_live(*updates)
        scores = {site: updates[site].score for site in self.view.live if site in updates}
        while True:
            try:
                terms = [
                    Term(site, source_of(updates[site].model), s.examples) for site, s in scores.items() if s.examples
                ]
                if not terms:
                    raise Error(_nothing_to_use(scores))
                with self.tracker.doing("transfer", "averaging"):
                    return model_of(await average(terms)), scores
            except RefusedUpdate as refusal:
                if not self.plan.min_clients:
                    raise
                scores[refusal.site] = Score(refused=refusal.reason)  # and start over without it

    async def commit(
        self,
        round: int,
        model: Model | Mapping[str, Any] | None,
        record: Round | Evaluations,
        state: Mapping[str, Any],
        final: bool,
    ) -> None:
        if round not in self.rounds:
            raise Error(
                f"cannot commit round {round!r}: the rounds left are {self.rounds.start} to {self.rounds.stop - 1}"
            )
        if not isinstance(record, Round | Evaluations):
            raise Error(f"a commit's record is a ccwf.Round or ccwf.Evaluations, not {type(record).__name__}")
        self.tracker.round = round = int(round)
        record = _checked(record)
        body, sources = to_bytes(state, "the committed state")
        packed = None if model is None else await self.load(model)
        parts = [await source.load() for source in sources]
        self._holdings.commits[Kept(self.view.number, round, self.site)] = (packed, body, parts)
        commit = Commit(self.view.number, round, self._after, packed is not None, bool(final))
        field = "record" if isinstance(record, Round) else "evaluations"
        self._emit(msgspec.structs.replace(commit, **{field: record}))
        self._note_commit(round)
        if final:
            with self.tracker.doing("wait", "waiting for the workflow to end"):
                await asyncio.Event().wait()

    async def fetch(self, kept: Kept) -> Checkpoint:
        """A commit, from the site that holds it."""
        reply_to = f"{_FETCH} {next(self._fetches)}"
        await self.post([kept.holder], _FETCH, (kept.view, kept.round, reply_to), "a request")
        with self.tracker.doing("wait", f"waiting for {kept.holder} to send the model of round {kept.round}"):
            _, found = await self.take(reply_to, kept.holder)
        if found is None:
            raise Error(f"{kept.holder} no longer holds the model of round {kept.round}")
        return Checkpoint(kept.round, *found)

    async def serve_commits(self) -> None:
        while True:
            await self._serve_commit()  # a call of its own, so that no model stays referenced while this waits

    async def _serve_commit(self) -> None:
        sender, (view, round, reply_to) = await self.take(_FETCH, None)
        if sender not in self.plan.participants:
            return
        found = None
        if held := self._holdings.commits.get(Kept(view, round, self.site)):
            model, body, parts = held
            found = (model_of(model) if model else None, await from_bytes(body, parts))
        await self.post([sender], reply_to, found, "a commit")

    def _note_commit(self, round: int) -> None:
        self._after = max(round, self._after or 0)
        if round + 1 in self.rounds:
            self.tracker.round = max(self.tracker.round or 0, round + 1)

    def require_live(self, *sites: str) -> None:
        for site in sites:
            if site not in self._live:
                raise Error(f"{site!r} is not one of the workflow's live sites, which are in `self.sites`")


def _key(topic: Topic) -> str:
    parts = topic if isinstance(topic, tuple) else (topic,)
    return repr(tuple(str(part) if isinstance(part, str) else int(part) for part in parts))


def _checked(record: Round | Evaluations) -> Round | Evaluations:
    """The record with plain types, and with the sites whose updates were refused listed as absent."""
    try:
        record = msgspec.convert(msgspec.to_builtins(record, enc_hook=lambda number: number.item()), type(record))
    except (msgspec.ValidationError, AttributeError, TypeError, ValueError) as error:
        raise Error(f"the record that was committed is malformed: {error}") from None
    if isinstance(record, Evaluations):
        return record
    if record.contributors and not any(score.examples for score in record.contributors.values()):
        raise Error(_nothing_to_use(record.contributors))
    refused = {site: f"its update was refused: {s.refused}" for site, s in record.contributors.items() if s.refused}
    contributors = {site: score for site, score in record.contributors.items() if site not in refused}
    return replace(record, contributors=contributors, absent=record.absent | refused)


def _nothing_to_use(scores: Mapping[str, Score]) -> str:
    refusals = [f"{site}: {score.refused}" for site, score in scores.items() if score.refused]
    return f"no update of this round can be used ({'; '.join(refusals[:5])})" if refusals else NO_EXAMPLES
