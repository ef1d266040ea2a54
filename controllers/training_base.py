"""What swarm and cyclic share at the sites: each round's model is sent to all, scored, ranked and committed."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import ccwf

from .ranking import Ranking
from .total_ranking import TotalRanking
from .training_settings import Training


@dataclass(kw_only=True)
class TrainingState:
    """What a site takes from one round into the next. `TrainingClient.lead` and `follow` bring it up to date."""

    model: ccwf.Model | None
    """The latest global model.

    It may be large, so a workflow sets this to None once it no longer needs the model. It is also None after a round
    whose leader found this site frozen, and sent it no model.
    """
    carried: dict[str, Any]
    """What each round's leader commits and passes on to the next: the ranking's standing, and a strategy's state."""
    evaluates: bool
    """Whether the sites are asked to score each round's model. False once a round has shown that none of them can."""
    replicated: bool = False
    """Whether every site makes each round's model and the strategy's state itself, so that the leader sends neither."""
    trained: ccwf.Score | None = None
    """This site's own score of the round's training. A secure job needs it, since no leader has `contributors`."""

    def for_others(self) -> dict[str, Any]:
        """The part of `carried` that the leader sends to the other sites."""
        return {key: value for key, value in self.carried.items() if not (self.replicated and key == "strategy")}


class TrainingClient(ccwf.ClientSideController):
    """The base of a training workflow's half at the sites, which closes rounds once the workflow has their models.

    `run` calls `begin` once. Then in each round one site, the leader, puts the new model in the state and calls
    `lead`, and every other site calls `follow`. That gives the workflow `key_metric`, `patience`, a `best` model
    and recovery.
    """

    settings: Training

    async def begin(self, *, spread: bool = False) -> TrainingState:
        """Return the state that the first round starts from. The starting site gets the model, and sends it to all.

        With `spread` all sites help to pass a large model on, and so all wait for the slowest.
        """
        if spread:
            model = await self.starting_model(shared=True)
        else:
            if self.site == self.starting_site:
                await self.send(self.sites, "start", await self.starting_model())
            model = await self.receive("start", self.starting_site or self.sites[0])
        return TrainingState(
            model=model,
            carried=dict(self.checkpoint.state) if self.checkpoint else {},
            evaluates=self.settings.evaluate_rounds,
        )

    async def lead(
        self,
        round: int,
        state: TrainingState,
        record: ccwf.Round,
        *,
        frozen: Collection[str] = (),
        given_global_model: Iterable[str] | None = None,
    ) -> None:
        """Close the round whose result is `state.model`: send it to all sites, rank it by their scores, and commit it.

        The `frozen` sites get None in its place, since it would stay in memory here until they had fetched it.
        `given_global_model` names the contributors that trained on the last round's model itself, by default all.
        Where no site evaluates, the metrics of their training can score that model.
        """
        others = [site for site in self.sites if site != self.site]

        async def rank_and_commit(record: ccwf.Round) -> None:
            if self.settings.secure:
                ranking: Ranking = TotalRanking(self.settings, state.carried.get("standing"), self.warn)
            else:  # the ranking needs any AUC over all sites, whose histograms have stayed at those
                contributors = await self.pool(record.contributors)
                record = replace(record, contributors=contributors, scores=await self.pool(record.scores))
                ranking = Ranking(self.settings, state.carried.get("standing"), self.warn)
            record = ranking.rank(round, record, given_global_model)
            state.carried["standing"] = ranking.state
            await self.commit(round, state.model, record, state=state.carried, final=ranking.is_final(round))

        async def send_model(carried: dict[str, Any] | None) -> None:
            model = None if state.replicated else state.model
            await self.send([site for site in others if site not in frozen], ("model", round), (model, carried))
            await self.send(frozen, ("model", round), (None, carried))

        # In a secure job all sites have the model, and add their scores up together.
        if self.settings.secure:
            await rank_and_commit(await self._record_of_totals(round, state))
            await send_model(state.for_others())
            return

        # With no scores to wait for, commit first. One message then closes the round, which saves a round trip.
        if not state.evaluates:
            await rank_and_commit(record)
            await send_model(state.for_others())
            return

        # Otherwise send the model, gather its scores and commit. The message "standing" then closes the round.
        await send_model(None)
        async with meanwhile(self._score(round, state.model, leader=self.site)):
            scorers = [site for site in self.sites if site not in frozen and site not in record.absent]
            replies = await self.collect(("score", round), scorers)
        scores = {site: score for site, score in replies.items() if score is not None}
        await rank_and_commit(replace(record, scores=scores))
        state.evaluates = bool(scores) or len(replies) < len(self.sites)
        await self.send(others, ("standing", round), (state.for_others(), state.evaluates))

    async def follow(self, round: int, state: TrainingState, *, leader: str) -> None:
        """Receive the round's model from `leader` into `state`, score it, and wait until the round is closed.

        A large model stays at the leader until this site first uses it, to score it or to train on it.
        """
        if self.settings.secure:
            await self._record_of_totals(round, state)
        if state.replicated:
            _, carried = await self.receive(("model", round), leader)
        else:
            state.model = None  # so that the old model is freed while this site waits
            state.model, carried = await self.receive(("model", round), leader)
        if carried is not None:  # the leader has committed the round already, and wants no scores
            state.carried |= carried
            return
        async with meanwhile(self._score(round, state.model, leader=leader)):
            # Waiting for the commit means that no site trains a round which `patience` then throws away.
            carried, state.evaluates = await self.receive(("standing", round), leader)
            state.carried |= carried

    async def collect(self, topic: tuple[str, int], senders: list[str]) -> dict[str, Any]:
        """Gather the round's updates or scores. A workflow that does not wait for stragglers overrides this."""
        return await self.gather(topic, senders)

    async def _record_of_totals(self, round: int, state: TrainingState) -> ccwf.Round:
        """Score the round's model, and sum that score and the one of training with those of all other sites."""
        score = await self.evaluate(state.model, round) if state.evaluates and state.model is not None else None
        totals = await self.sum_scores("round", {"train": state.trained, "evaluate": score}, round)
        return ccwf.Round(training_total=totals["train"], score_total=totals["evaluate"])

    async def _score(self, round: int, model: ccwf.Model | None, *, leader: str) -> None:
        if model is not None:
            await self.send(leader, ("score", round), await self.evaluate(model, round))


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
