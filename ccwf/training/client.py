"""A training workflow's half at the sites: each round's model is sent to all, scored, ranked and committed."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Coroutine, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import Error
from ..workflow.client_controller import ClientSideController, Topic
from ..workflow.records import Round, Score, Update
from .ranking import Ranking
from .settings import Training
from .total_ranking import TotalRanking

if TYPE_CHECKING:
    from ..tensors.model import Model

STANDING = "standing"  # the key of the ranking's state in a commit, beside the workflow's own keys


class TrainingClient(ClientSideController):
    """The base of a training workflow's half at the sites, which closes rounds once the workflow has their models.

    `run` calls `begin` once. Then in each round one site, the leader, sets `self.model` and calls `lead`, and every
    other site calls `follow`. That gives the workflow scores, `key_metric`, `patience`, a `best` model and recovery.
    """

    settings: Training

    # Private names here are long, since a subclass would override a `_score` or `_model` without knowing it.
    _has_begun = False
    _model_if_held: Model | None = None  # also None after a round whose leader found this site frozen
    _model_is_new = False  # whether the workflow has set it since the last round was closed
    _own_state: dict[str, Any]
    _standing: dict[str, Any] | None = None  # of the ranking
    _evaluates = True  # whether the sites score each round's model. False once a round has shown that none can
    _replicated = False  # whether every site makes each round's model and state["strategy"], so neither is sent
    _last_training_score: Score | None = None  # of this site's training in this round, for the totals of a secure job

    @property
    def model(self) -> Model:
        """The latest global model. It can be set to a dict of arrays too, and `del self.model` frees its memory."""
        self._require_begun()
        if self._model_if_held is None:
            raise Error("self.model was deleted, and has not been set again")
        return self._model_if_held

    @model.setter
    def model(self, model: Model | Mapping[str, Any]) -> None:
        from ..tensors.model import Model  # late, since `ccwf check` loads this module and needs no NumPy

        if isinstance(model, tuple) and any(isinstance(part, Model) for part in model):
            raise Error("self.model takes one model. Write `self.model, contributors, _ = await self.aggregate(...)`")
        self._model_if_held = model if isinstance(model, Model) else Model(model)
        self._model_is_new = True

    @model.deleter
    def model(self) -> None:
        self._model_if_held = None

    @property
    def state(self) -> dict[str, Any]:
        """What else later rounds need. The leader's is committed with the model, and replaces each other site's."""
        self._require_begun()
        return self._own_state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._require_begun()  # which would replace it
        if not isinstance(state, dict):
            raise Error(f"self.state must stay a dict, not become a {type(state).__name__}")
        self._own_state = state

    async def begin(self) -> None:
        """Set `model` and `state` to those of the last commit, or else to the starting model and an empty dict."""
        await self._begin_with_first_model(spread=self.settings.secure)

    async def lead(self, round: int, contributors: Mapping[str, Score] | Round | None = None) -> None:
        """Close the round whose result is `self.model`: send it to all sites, rank it by their scores, and commit it.

        `contributors` are the scores of the updates that went into it, or a `Round` that holds them. If the workflow
        ends here, this does not return.
        """
        if isinstance(contributors, Round):
            record = contributors
        elif contributors is None or (
            isinstance(contributors, Mapping) and all(isinstance(score, Score) for score in contributors.values())
        ):
            record = Round(contributors=dict(contributors or {}), aggregator=self.site)
        else:
            raise Error("lead takes the round, and a dict from each site that has contributed to its ccwf.Score")
        self._require_new_model("lead")
        await self._lead_with_record(round, record, contributors_known=contributors is not None)

    async def follow(self, round: int, leader: str) -> None:
        """Receive the round's `model` and `state` from `leader`, score the model, and wait until the round is closed.

        A large model stays at the leader until this site first uses it, to score it or to train on it.
        """
        self._require_begun()
        if leader == self.site:
            raise Error("a site cannot follow itself. The round's leader calls lead, and all other sites follow")
        if self.settings.secure:
            self._require_new_model("follow, in a secure job")
            await self._record_of_totals(round)
        self._model_is_new = False
        if self._all_make_the_model:
            _, carried = await self.receive(self._topic_of_base("model", round), leader)
        else:
            self._model_if_held = None  # so that the old model is freed while this site waits
            self._model_if_held, carried = await self.receive(self._topic_of_base("model", round), leader)
        if carried is None:  # or else the leader has committed the round already, and wants no scores
            async with meanwhile(self._send_round_score(round, self._model_if_held, leader=leader)):
                # Waiting for the commit means that no site trains a round which `patience` then throws away.
                carried, self._evaluates = await self.receive(self._topic_of_base("standing", round), leader)
        self._take_over((self.state if self._replicated else {}) | carried)

    async def train(self, model: Model | Mapping[str, Any], round: int) -> Update:
        update = await super().train(model, round)
        self._last_training_score = update.score
        return update

    def _after_run(self) -> None:
        self._has_begun = False
        self._model_if_held = None
        self._last_training_score = None
        self._own_state = {}

    async def _begin_with_first_model(self, *, spread: bool) -> None:
        """With `spread` all sites help to pass a large model on, and so all wait for the slowest."""
        if spread:
            self._model_if_held = await self.starting_model(shared=True)
        else:
            if self.site == self.starting_site:
                await self.send(self.sites, self._topic_of_base("start"), await self.starting_model())
            self._model_if_held = await self.receive(self._topic_of_base("start"), self.starting_site or self.sites[0])
        self._take_over(self.checkpoint.state if self.checkpoint else {})
        self._evaluates = self.settings.evaluate_rounds
        self._model_is_new = False
        self._has_begun = True

    async def _lead_with_record(
        self, round: int, record: Round, *, contributors_known: bool = True, frozen: Collection[str] = ()
    ) -> None:
        """As `lead`. The `frozen` sites get None for the model, which would stay in memory until they fetched it."""
        if STANDING in self.state:
            raise Error(f"the key {STANDING!r} of self.state is taken: the ranking of rounds is committed under it")
        self._model_is_new = False
        others = [site for site in self.sites if site != self.site]

        async def rank_and_commit(record: Round) -> None:
            if self.settings.secure:
                ranking: Ranking = TotalRanking(self.settings, self._standing, self.warn)
                known = record.training_total is not None
            else:  # the ranking needs any AUC over all sites, whose histograms have stayed at those
                contributors = await self.pool(record.contributors)
                record = replace(record, contributors=contributors, scores=await self.pool(record.scores))
                ranking = Ranking(self.settings, self._standing, self.warn)
                known = contributors_known
            record = ranking.rank(round, record, contributors_known=known)
            self._standing = ranking.state
            await self.commit(round, self._model_if_held, record, state=self._carried(), final=ranking.is_final(round))

        def for_others() -> dict[str, Any]:
            return {key: value for key, value in self._carried().items() if key != "strategy" or not self._replicated}

        async def send_model(carried: dict[str, Any] | None) -> None:
            model = None if self._all_make_the_model else self._model_if_held
            topic = self._topic_of_base("model", round)
            await self.send([site for site in others if site not in frozen], topic, (model, carried))
            await self.send(frozen, topic, (None, carried))

        # In a secure job all sites have the model, and add their scores up together.
        if self.settings.secure:
            await rank_and_commit(await self._record_of_totals(round))
            await send_model(for_others())
            return

        # With no scores to wait for, commit first. One message then closes the round, which saves a round trip.
        if not self._evaluates:
            await rank_and_commit(record)
            await send_model(for_others())
            return

        # Otherwise send the model, gather its scores and commit. The message "standing" then closes the round.
        await send_model(None)
        async with meanwhile(self._send_round_score(round, self._model_if_held, leader=self.site)):
            scorers = [site for site in self.sites if site not in frozen and site not in record.absent]
            replies = await self._gather_round_replies(self._topic_of_base("score", round), scorers)
        scores = {site: score for site, score in replies.items() if score is not None}
        await rank_and_commit(replace(record, scores=scores))
        self._evaluates = bool(scores) or len(replies) < len(self.sites)
        await self.send(others, self._topic_of_base("standing", round), (for_others(), self._evaluates))

    async def _gather_round_replies(self, topic: Topic, senders: list[str]) -> dict[str, Any]:
        """Gather the round's scores. A workflow that does not wait for stragglers overrides this."""
        return await self.gather(topic, senders)

    @property
    def _all_make_the_model(self) -> bool:
        return self._replicated or self.settings.secure

    def _carried(self) -> dict[str, Any]:
        """What a round's leader commits and passes on, beside the model."""
        return self.state | {STANDING: self._standing}

    def _take_over(self, carried: Mapping[str, Any]) -> None:
        self._own_state = dict(carried)
        self._standing = self._own_state.pop(STANDING, None)

    def _topic_of_base(self, *parts: str | int) -> Topic:
        """A topic of this class. For a job's own subclass it gets a prefix, to keep it from the topics of that."""
        if not type(self).__module__.startswith("ccwf."):
            return ("ccwf", *parts)
        return parts[0] if len(parts) == 1 else parts

    def _require_begun(self) -> None:
        if not self._has_begun:
            raise Error("the `run` of a TrainingClient must start with `await self.begin()`")

    def _require_new_model(self, before: str) -> None:
        """A workflow that forgets to set the model would otherwise complete, with the one that it started from."""
        _ = self.model  # which says why, if there is none
        if not self._model_is_new:
            raise Error(
                f"set self.model to the round's result before {before}. Changing the dict from `weights()` does not "
                "change it. To keep the model as it is, write `self.model = self.model`"
            )

    async def _record_of_totals(self, round: int) -> Round:
        """Score the round's model, and sum that score and the one of training with those of all other sites."""
        score = (
            await self.evaluate(self._model_if_held, round)
            if self._evaluates and self._model_if_held is not None
            else None
        )
        totals = await self.sum_scores(
            self._topic_of_base("round"), {"train": self._last_training_score, "evaluate": score}, round
        )
        self._last_training_score = None
        return Round(training_total=totals["train"], score_total=totals["evaluate"])

    async def _send_round_score(self, round: int, model: Model | None, *, leader: str) -> None:
        if model is not None:
            await self.send(leader, self._topic_of_base("score", round), await self.evaluate(model, round))


@asynccontextmanager
async def meanwhile(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `work` beside the `async with` block, and cancel it if the block ends first.

    This is how a straggler gives up a task whose round has closed, and keeps up with the other sites.
    """
    import asyncio  # late, since `ccwf check` loads this module and would take a tenth longer

    async with asyncio.TaskGroup() as group:
        task = group.create_task(work)
        yield
        task.cancel()
