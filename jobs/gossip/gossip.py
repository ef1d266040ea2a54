"""Gossip learning: each site keeps a model of its own, and averages it with another site's in every round."""

from __future__ import annotations

from collections.abc import Iterable

import ccwf


class GossipClient(ccwf.ClientSideController):
    """The half of the workflow that runs at each site."""

    async def run(self) -> None:
        model = await self._first_model()
        for round in self.rounds:
            update = await self.train(model, round)
            group = self._group(round)
            await self.send(group, ("update", round), update)
            updates: dict[str, ccwf.Update] = await self.gather(("update", round), group)
            if any(each.score.examples for each in updates.values()):
                model, _, _ = await self.aggregate(updates)
            await self._record(round, model, update.score)

    async def _first_model(self) -> ccwf.Model:
        if self.checkpoint and self.checkpoint.model:  # a recovery: all go on from the one model that was committed
            return self.checkpoint.model
        starter = self.starting_site or self.sites[0]
        if self.site == starter:
            await self.send(self.sites, "start", await self.starting_model())
        model: ccwf.Model = await self.receive("start", starter)
        return model

    def _group(self, round: int) -> list[str]:
        """This site and its partner. All sites draw the same pairs; an odd site out joins one of the pairs."""
        order = list(self.sites)
        self.random(round).shuffle(order)
        pairs = len(order) // 2
        return order[order.index(self.site) % pairs :: pairs]

    async def _record(self, round: int, model: ccwf.Model, trained: ccwf.Score) -> None:
        """Have all sites score one site's model, which it commits. Sites take turns, and each keeps its own model."""
        committer = self.sites[round % len(self.sites)]
        if self.site == committer:
            await self.send(self.sites, ("sample", round), model)
        score = await self.evaluate(await self.receive(("sample", round), committer), round)
        await self.send(committer, ("report", round), (trained, score))
        if self.site == committer:
            reports = await self.gather(("report", round), self.sites)
            record = ccwf.Round(
                contributors={site: report[0] for site, report in reports.items()},
                scores={site: report[1] for site, report in reports.items()},
            )
            await self.commit(round, model, record)


class Gossip(ccwf.ServerSideController):
    """The workflow that job.yaml names. It has no arguments of its own."""

    client = GossipClient

    task_name_prefix: str = "gossip"

    def check(self) -> Iterable[tuple[str, str]]:
        if self.secure:
            yield "", "gossip cannot be secure: each site sees its partner's update."

    def needs(self) -> set[str]:
        return {"model", "train", "evaluate"}
