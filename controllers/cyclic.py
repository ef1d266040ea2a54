"""Cyclic learning: the model visits each site in turn, and a round is one full pass."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

import ccwf


class CyclicClient(ccwf.TrainingClient):
    """The half of cyclic learning that runs at each site. The algorithm is in `_run_round`."""

    settings: Cyclic

    async def run(self) -> None:
        await self.begin()
        for round in self.rounds:
            await self._run_round(round)

    async def _run_round(self, round: int) -> None:
        """Pass `self.model` from site to site, each training it, and replace it with the last site's result."""
        order = self._order(round)
        leader = order[-1]
        if self.site not in order:
            await self.follow(round, leader)
            return
        turn = order.index(self.site)

        # The first site trains the global model, and each later site the result of the site before it.
        model = self.model if turn == 0 else None
        del self.model  # here and below, a model is dropped as soon as it is not needed, to free its memory
        if model is None:
            model = await self.receive(("turn", round), order[turn - 1])
        update = await self.train(model, round)
        del model

        # Every site but the last passes its result on, waits for the round's model, and scores it.
        if self.site != leader:
            await self.send(order[turn + 1], ("turn", round), update.model)
            await self.send(leader, ("trained", round), update.score)
            del update
            await self.follow(round, leader)
            return

        # The last site's result is the round's model. It sends that to all, ranks it by their scores, and commits it.
        self.model = update.model
        contributors = await self.gather(("trained", round), order[:-1]) | {leader: update.score}
        # Only the first site with examples was given the last round's model, so only its metrics can score that.
        for site in [site for site, score in contributors.items() if score.examples][1:]:
            contributors[site] = replace(contributors[site], scores_input=False)
        await self.lead(round, ccwf.Round(contributors=contributors))

    def _order(self, round: int) -> list[str]:
        """The sites that train in `round`, in their order. Every site arrives at the same."""
        first = self.sites.index(self.starting_site or self.sites[0])
        order = [*self.sites[first:], *self.sites[:first]]
        as_listed = self.settings.site_order == "listed" and round == self.settings.start_round
        if (count := self.settings.sites_per_round or len(order)) < len(order):
            return self.random(round).sample(order, count)
        if self.settings.cyclic_order == "fixed" or as_listed:
            return order
        if self.settings.cyclic_order == "random":
            return self._shuffled(order, round)

        # Two sites can only take turns. With more, swapping the first two leaves the last site as it was drawn, so
        # the round before can be drawn again without going further back.
        if len(order) == 2:
            return order
        after_listed = self.settings.site_order == "listed" and round == self.settings.start_round + 1
        previous = order if after_listed else self._shuffled(order, round - 1)
        drawn = self._shuffled(order, round)
        return [drawn[1], drawn[0], *drawn[2:]] if drawn[0] == previous[-1] else drawn

    def _shuffled(self, sites: list[str], round: int) -> list[str]:
        shuffled = list(sites)
        self.random(round).shuffle(shuffled)
        return shuffled


class Cyclic(ccwf.Training):
    """The workflow `cyclic`, and its arguments."""

    client = CyclicClient
    _never_secure = "each site gets the model from the site before it, and so sees that site's update"

    task_name_prefix: str = "cyclic"
    cyclic_order: Literal["fixed", "random", "random_no_repeat"] = "fixed"
    sites_per_round: Annotated[int, Meta(ge=1)] | None = None
    """How many sites train in a round. If that is fewer than there are, they and their order are drawn each round."""
