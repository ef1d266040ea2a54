"""Swarm learning: all trainers train, and the sites take turns to average their updates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import ccwf

from .strategies import make_strategy
from .training_base import Aggregating, TrainingClient, meanwhile

FROZEN_AFTER = 1.0  # seconds that a round which leaves stragglers behind waits for a sign of life


class SwarmClient(TrainingClient):
    settings: Swarm

    async def run(self) -> None:
        trainers = self._present(self.settings.train_clients, "train_clients")
        aggregators = self._present(self.settings.aggr_clients, "aggr_clients")
        await self.begin()
        for round in self.rounds:
            aggregator = aggregators[round % len(aggregators)]
            if self.settings._leaves_stragglers:
                await self.send(aggregator, ("awake", round), None)
            # The old model is let go of after training, unless the averaging needs it.
            base = self.peek_model() if self.site == aggregator and self.settings._needs_base else None
            async with meanwhile(self._contribute(self.take_model(), round, aggregator, trainers)):
                if self.site == aggregator:
                    heir = aggregators[(round + 1) % len(aggregators)]
                    await self.lead(
                        round, *await self._aggregate(round, trainers, base), await self._frozen(round, heir)
                    )
                else:
                    await self.follow(round, aggregator)

    async def collect(self, topic: tuple[str, int], senders: list[str]) -> dict[str, Any]:
        settings = self.settings
        enough, grace = settings.min_responses_required, settings.wait_time_after_min_resps_received
        return await self.gather(topic, senders, enough=enough, grace=grace, timeout=settings.learn_task_timeout)

    async def _contribute(self, model: ccwf.Model | None, round: int, aggregator: str, trainers: list[str]) -> None:
        if self.site in trainers and model is not None:
            await self.send(aggregator, ("update", round), await self.train(model, round))

    async def _aggregate(
        self, round: int, trainers: list[str], base: ccwf.Model | None
    ) -> tuple[ccwf.Model, ccwf.Round]:
        updates: dict[str, ccwf.Update] = await self.collect(("update", round), trainers)
        late = [site for site in trainers if site not in updates]
        settings = self.settings
        if len(updates) < min(settings.min_responses_required or 1, len(trainers)):
            if settings.require_responses:
                raise ccwf.Error(f"too few updates came within learn_task_timeout; none from {', '.join(late)}")
            for site in late:
                self.warn("its update missed learn_task_timeout, and a round closed with too few", site)
        absent = dict.fromkeys(late, "its update had not come when the round closed")
        contributors = {site: update.score for site, update in updates.items()}
        if late and base is not None and not settings.has_weight(contributors):
            return base, ccwf.Round(contributors=contributors, aggregator=self.site, absent=absent)
        model, contributors, self.carried["strategy"] = await self.aggregate(
            updates,
            base,
            strategy=make_strategy(settings.strategy),
            state=self.carried.get("strategy"),
            clip_norm=settings.clip_norm,
            site_weights=settings.site_weights,
        )
        return model, ccwf.Round(contributors=contributors, aggregator=self.site, absent=absent)

    async def _frozen(self, round: int, heir: str) -> list[str]:
        """A site that is merely slow to train still follows the rounds. These have not even begun this one."""
        if not self.settings._leaves_stragglers:
            return []
        awake = await self.gather(("awake", round), self.sites, timeout=FROZEN_AFTER)
        return [site for site in self.sites if site not in awake and site != heir]  # the next round waits for it anyway

    def _present(self, named: list[str] | None, argument: str) -> list[str]:
        present = [site for site in self.sites if not named or site in named]
        if not present:
            raise ccwf.Error(f"none of the {argument} is left")
        return present


class Swarm(Aggregating):
    client = SwarmClient
    site_arguments = ("aggr_clients", "train_clients", "score_weights", "site_weights")

    task_name_prefix: str = "swarm"
    aggr_clients: list[str] | None = None
    train_clients: list[str] | None = None
    min_responses_required: int | None = None
    wait_time_after_min_resps_received: float = 10
    learn_task_timeout: float | None = None
    require_responses: bool = True
    """Whether too few updates within `learn_task_timeout` fail the job, or close the round."""

    @property
    def _needs_base(self) -> bool:
        return self._leaves_stragglers or self.clip_norm is not None or make_strategy(self.strategy) is not None

    @property
    def _leaves_stragglers(self) -> bool:
        return self.min_responses_required is not None or self.learn_task_timeout is not None

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        for argument in ("min_responses_required", "learn_task_timeout"):
            if (value := getattr(self, argument)) is not None and value <= 0:
                yield argument, f"{argument} must be more than 0, not {value:g}."
        if self.wait_time_after_min_resps_received < 0:
            yield "wait_time_after_min_resps_received", "wait_time_after_min_resps_received cannot be negative."
