"""Swarm learning: all trainers train, and the sites take turns to average their updates."""

from __future__ import annotations

import ccwf

from .training import Training, TrainingClient


class SwarmClient(TrainingClient):
    settings: Swarm

    async def run(self) -> None:
        trainers = self._present(self.settings.train_clients, "train_clients")
        aggregators = self._present(self.settings.aggr_clients, "aggr_clients")
        await self.begin()
        for round in self.rounds:
            aggregator = aggregators[round % len(aggregators)]
            if self.site in trainers:
                await self.send(aggregator, ("update", round), await self.train(self.take_model(), round))
            if self.site == aggregator:
                await self.lead(round, *await self._aggregate(round, trainers))
            else:
                await self.follow(round, aggregator)

    async def _aggregate(self, round: int, trainers: list[str]) -> tuple[ccwf.Model, ccwf.Round]:
        updates: dict[str, ccwf.Update] = await self.gather(("update", round), trainers)
        model, contributors = await self.average(updates)
        return model, ccwf.Round(contributors=contributors, aggregator=self.site)

    def _present(self, named: list[str] | None, argument: str) -> list[str]:
        present = [site for site in self.sites if not named or site in named]
        if not present:
            raise ccwf.Error(f"none of the {argument} is left")
        return present


class Swarm(Training):
    client = SwarmClient
    site_arguments = ("aggr_clients", "train_clients")

    task_name_prefix: str = "swarm"
    aggr_clients: list[str] | None = None
    train_clients: list[str] | None = None
