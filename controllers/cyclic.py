"""Cyclic learning: the model visits each site in turn, and a round is one full pass."""

from __future__ import annotations

from typing import Literal

import ccwf

from .training_base import Training, TrainingClient


class CyclicClient(TrainingClient):
    settings: Cyclic

    async def run(self) -> None:
        await self.begin()
        for round in self.rounds:
            order = self._order(round)
            await self._take_turn(round, order)
            if self.site != order[-1]:
                await self.follow(round, order[-1])

    async def _take_turn(self, round: int, order: list[str]) -> None:
        turn, leader = order.index(self.site), order[-1]
        model = self.take_model()
        if turn > 0:
            model = await self.receive(("turn", round), order[turn - 1])
        update = await self.train(model, round)
        del model
        if self.site == leader:
            contributors = await self.gather(("trained", round), order[:-1]) | {leader: update.score}
            await self.lead(round, update.model, ccwf.Round(contributors=contributors))
        else:
            await self.send(order[turn + 1], ("turn", round), update.model)
            await self.send(leader, ("trained", round), update.score)

    def scorers(self, record: ccwf.Round) -> list[str]:
        return [site for site, score in record.contributors.items() if score.examples][:1]

    def _order(self, round: int) -> list[str]:
        first = self.sites.index(self.starting_site or self.sites[0])
        order = [*self.sites[first:], *self.sites[:first]]
        as_listed = self.settings.site_order == "listed" and round == self.settings.start_round
        if self.settings.cyclic_order == "random" and not as_listed:
            self.random(round).shuffle(order)
        return order


class Cyclic(Training):
    client = CyclicClient

    task_name_prefix: str = "cyclic"
    cyclic_order: Literal["fixed", "random"] = "fixed"
