"""What the training workflows share: each round's model is sent to all, scored, ranked and committed."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

import ccwf

from .direction import lower_is_better
from .ranking import Ranking
from .strategies import make_strategy


class Training(ccwf.ServerSideController):
    evaluate_rounds: bool = True
    """Whether each round's model is given to `evaluate`, if the job has one."""
    key_metric: str | None = None
    key_metric_mode: Literal["max", "min"] | None = None
    patience: int | None = None
    require_key_metric: bool = True
    score_weights: dict[str, Annotated[float, Meta(ge=0)]] | None = None
    """What each site's weight is multiplied by when rounds are ranked."""
    weigh_scores_by_examples: bool = True

    site_arguments: ClassVar[tuple[str, ...]] = ("score_weights",)

    def direction(self) -> Literal["max", "min"]:
        """`key_metric_mode`, or else what the key_metric's name says."""
        return self.key_metric_mode or ("min" if lower_is_better(self.key_metric or "") else "max")

    def check(self) -> Iterable[tuple[str, str]]:
        if self.patience is not None and self.patience < 1:
            yield "patience", f"patience must be at least 1, not {self.patience}."
        if self.patience is not None and not self.key_metric:
            yield "patience", "patience needs a key_metric to watch."
        if self.starting_client_policy == "EMPTY" and not self.starting_client:
            yield "starting_client_policy", "training needs a starting client, so the policy cannot be EMPTY."

    def has_weight(self, contributors: Mapping[str, ccwf.Score]) -> bool:
        """Whether any of a round's updates counts in its model."""
        return any(score.examples for score in contributors.values())

    def foresee(self) -> Iterable[tuple[str, str]]:
        if self.key_metric and self.key_metric_mode == "max" and lower_is_better(self.key_metric):
            yield "key_metric_mode", f"{self.key_metric!r} sounds like a loss, and its highest value will be best."

    def needs(self) -> set[str]:
        return {"model", "train", "score"} if self.key_metric else {"model", "train"}


class Aggregating(Training):
    strategy: str | dict[str, Any] = "fedavg"
    clip_norm: Annotated[float, Meta(gt=0)] | None = None
    site_weights: dict[str, Annotated[float, Meta(ge=0)]] | None = None
    """What each site's examples are multiplied by."""

    site_arguments: ClassVar[tuple[str, ...]] = ("score_weights", "site_weights")

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        try:
            make_strategy(self.strategy)
        except ccwf.ConfigError as error:
            yield from (("strategy", fault) for fault in error.faults)

    def has_weight(self, contributors: Mapping[str, ccwf.Score]) -> bool:
        factors = self.site_weights or {}
        return any(score.examples * factors.get(site, 1) for site, score in contributors.items())

    def foresee(self) -> Iterable[tuple[str, str]]:
        yield from super().foresee()
        for site, factor in (self.site_weights or {}).items():
            if not factor:
                yield "site_weights", f"site_weights gives the updates of {site} no weight."


class TrainingClient(ccwf.ClientSideController):
    settings: Training
    carried: dict[str, Any]
    """What goes from one round's leader to the next, and into its commit."""

    async def begin(self) -> None:
        """Get the model that the first round starts from, which the starting site alone has to have."""
        self.carried = dict(self.checkpoint.state) if self.checkpoint else {}
        self._unscored = not self.settings.evaluate_rounds  # or once it has shown that no site evaluates
        if self.site == self.starting_site:
            await self.send(self.sites, "start", await self.starting_model())
        self._latest: list[ccwf.Model] = [await self.receive("start", self.starting_site or self.sites[0])]

    def peek_model(self) -> ccwf.Model:
        return self._latest[0]

    def take_model(self) -> ccwf.Model:
        """The latest global model, once: it may be large, so nothing holds it beyond its use. See `lead` for None."""
        return self._latest.pop()

    async def lead(self, round: int, model: ccwf.Model, record: ccwf.Round, frozen: Collection[str] = ()) -> None:
        """Close the round whose result is `model`. All other sites `follow`.

        The `frozen` get None for the model, since it would stay in memory here until they had fetched it.
        """
        awake = [site for site in self.sites if site not in frozen]
        if self._unscored:  # so the verdict is known at once, and travels with the model
            await self._close(round, model, record)
        verdict = self.carried if self._unscored else None
        await self.send(awake, ("model", round), (model, verdict))
        await self.send(frozen, ("model", round), (None, verdict))
        if await self._receive_model(round, self.site):
            return
        async with meanwhile(self._score(round, self.site)):
            scores = await self.collect(("score", round), [site for site in awake if site not in record.absent])
        given = {site: score for site, score in scores.items() if score is not None}
        await self._close(round, model, replace(record, scores=given))
        self._unscored = not given and len(scores) == len(self.sites)
        others = [site for site in self.sites if site != self.site]
        await self.send(others, ("standing", round), (self.carried, self._unscored))

    async def follow(self, round: int, leader: str) -> None:
        if await self._receive_model(round, leader):
            return
        async with meanwhile(self._score(round, leader)):
            # Waiting for the verdict means that no site trains a round which `patience` then throws away.
            self.carried, self._unscored = await self.receive(("standing", round), leader)

    async def collect(self, topic: tuple[str, int], senders: list[str]) -> dict[str, Any]:
        """The round's updates or scores. A workflow that does not wait for stragglers overrides this."""
        return await self.gather(topic, senders)

    def scorers(self, record: ccwf.Round) -> list[str]:
        """The contributors that trained on the global model itself."""
        return list(record.contributors)

    async def _close(self, round: int, model: ccwf.Model, record: ccwf.Round) -> None:
        judge = Ranking(self.settings, self.carried.get("standing"), self.warn)
        record = judge.rank(round, record, self.scorers(record))
        self.carried["standing"] = judge.state
        await self.commit(round, model, record, state=self.carried, final=judge.is_final(round))

    async def _receive_model(self, round: int, leader: str) -> bool:
        """Whether the round is closed with it."""
        self._latest.clear()
        model, carried = await self.receive(("model", round), leader)
        self._latest.append(model)
        self.carried = self.carried if carried is None else carried
        return carried is not None

    async def _score(self, round: int, leader: str) -> None:
        if (model := self.peek_model()) is not None:
            await self.send(leader, ("score", round), await self.evaluate(model, round))


@asynccontextmanager
async def meanwhile(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Do `work` beside the block, and drop it if the block ends first: a straggler keeps up with the rounds."""
    async with asyncio.TaskGroup() as group:
        task = group.create_task(work)
        yield
        task.cancel()
