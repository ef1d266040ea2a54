"""What the training workflows share: each round's model is sent to all, scored, ranked and committed."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Collection, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import ccwf


class Training(ccwf.ServerSideController):
    key_metric: str | None = None
    key_metric_mode: Literal["max", "min"] = "max"
    patience: int | None = None
    require_key_metric: bool = True

    def check(self) -> Iterable[tuple[str, str]]:
        if self.patience is not None and self.patience < 1:
            yield "patience", f"patience must be at least 1, not {self.patience}."
        if self.patience is not None and not self.key_metric:
            yield "patience", "patience needs a key_metric to watch."
        if self.starting_client_policy == "EMPTY" and not self.starting_client:
            yield "starting_client_policy", "training needs a starting client, so the policy cannot be EMPTY."

    def needs(self) -> set[str]:
        return {"model", "train", "score"} if self.key_metric else {"model", "train"}


@dataclass(frozen=True)
class Standing:
    """The best score so far, the sites that gave it, and the rounds that have passed since."""

    value: float | None = None
    sites: tuple[str, ...] = ()
    stale: int = 0

    def after(self, record: ccwf.Round, metric: str, mode: str) -> Standing:
        """The standing once `record` is in. Its `stale` is 0 exactly if that round is the new best."""
        if metric not in record.metrics:
            reported = sorted({name for score in record.scores.values() for name in score.metrics})
            if self == Standing() or (reported and metric not in reported):
                raise ccwf.Error(_unreported(metric, reported))
        value = record.metrics.get(metric, math.nan)
        sites = tuple(site for site, score in record.scores.items() if score.examples and metric in score.metrics)
        better = self.value is None or (value > self.value if mode == "max" else value < self.value)
        if math.isfinite(value) and better and set(self.sites) <= set(sites):
            return Standing(value, sites)
        return replace(self, stale=self.stale + 1)


def _unreported(metric: str, reported: list[str]) -> str:
    if metric in reported:
        return f"no site has any examples to score the key_metric {metric!r} with"
    return f"no site reports the key_metric {metric!r}; evaluate returned {', '.join(reported) or 'no metrics'}"


class TrainingClient(ccwf.ClientSideController):
    settings: Training

    async def begin(self) -> None:
        """Get the model that the first round starts from, which the starting site alone has to have."""
        self._standing = Standing(**self.checkpoint.state) if self.checkpoint else Standing()
        if self.site == self.starting_site:
            await self.send(self.sites, "start", await self.starting_model())
        self._latest: list[ccwf.Model] = [await self.receive("start", self.starting_site or self.sites[0])]

    def take_model(self) -> ccwf.Model:
        """The latest global model, once: it may be large, so nothing holds it beyond its use. See `lead` for None."""
        return self._latest.pop()

    async def lead(self, round: int, model: ccwf.Model, record: ccwf.Round, frozen: Collection[str] = ()) -> None:
        """Close the round whose result is `model`. All other sites `follow`.

        The `frozen` get None for the model, since it would stay in memory here until they had fetched it.
        """
        awake = [site for site in self.sites if site not in frozen]
        await self.send(awake, ("model", round), model)
        await self.send(frozen, ("model", round), None)
        async with meanwhile(self._score(round, self.site, await self._next_model(round, self.site))):
            scores = await self.collect(("score", round), [site for site in awake if site not in record.absent])
        record = replace(record, scores={site: score for site, score in scores.items() if score is not None})
        record = self._rank(record) if record.scores else self._rank_previous(round, record)
        final = round == self.rounds[-1] or self._standing.stale == self.settings.patience
        state = asdict(self._standing)
        await self.commit(round, model, record, state=state, final=final)  # a final commit never returns
        await self.send([site for site in self.sites if site != self.site], ("standing", round), state)

    async def follow(self, round: int, leader: str) -> None:
        async with meanwhile(self._score(round, leader, await self._next_model(round, leader))):
            # Waiting for the verdict means that no site trains a round which `patience` then throws away.
            self._standing = Standing(**await self.receive(("standing", round), leader))

    async def collect(self, topic: tuple[str, int], senders: list[str]) -> dict[str, Any]:
        """The round's updates or scores. A workflow that does not wait for stragglers overrides this."""
        return await self.gather(topic, senders)

    def scorers(self, record: ccwf.Round) -> list[str]:
        """The contributors that trained on the global model itself."""
        return list(record.contributors)

    def _rank(self, record: ccwf.Round) -> ccwf.Round:
        metric, settings = self.settings.key_metric, self.settings
        if not metric or (metric not in record.metrics and not settings.require_key_metric):
            return record
        self._standing = self._standing.after(record, metric, settings.key_metric_mode)
        return replace(record, best=None if self._standing.stale else metric)

    def _rank_previous(self, round: int, record: ccwf.Round) -> ccwf.Round:
        """With no `evaluate`, a script's metrics score the model that it received."""
        scores = {site: s for site in self.scorers(record) if (s := record.contributors[site]).scores_input}
        standing, ranked = self._standing, self._rank(ccwf.Round(scores=scores))
        if round == self.settings.start_round:  # the initial model is no round's, but a wrong key_metric has shown
            self._standing = standing
            return record
        return replace(record, previous=ranked) if scores else record

    async def _next_model(self, round: int, leader: str) -> ccwf.Model:
        self._latest.clear()
        self._latest.append(await self.receive(("model", round), leader))
        return self._latest[0]

    async def _score(self, round: int, leader: str, model: ccwf.Model | None) -> None:
        if model is not None:
            await self.send(leader, ("score", round), await self.evaluate(model, round))


@asynccontextmanager
async def meanwhile(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Do `work` beside the block, and drop it if the block ends first: a straggler keeps up with the rounds."""
    async with asyncio.TaskGroup() as group:
        task = group.create_task(work)
        yield
        task.cancel()
