"""A workflow of your own. Each round, a few sites train, and a leader averages and has all sites score the result."""

from collections.abc import Iterable

import ccwf


class CommitteeClient(ccwf.ClientSideController):
    """The half of the workflow that runs at each site. After a fault, `run` is called again for the rounds left."""

    settings: "Committee"

    async def run(self) -> None:
        leader = self.starting_site or self.sites[0]
        if self.site == leader:
            await self.send(self.sites, "start", await self.starting_model())  # or the last one committed
        model = await self.receive("start", leader)

        for round in self.rounds:
            committee = self.random(round).sample(self.sites, min(self.settings.size, len(self.sites)))
            leader = committee[0]  # all sites have drawn the same committee
            if self.site in committee:
                await self.send(leader, ("update", round), await self.train(model, round))
            if self.site == leader:
                model, contributors, _ = await self.aggregate(await self.gather(("update", round), committee))
                await self.send(self.sites, ("model", round), model)
            model = await self.receive(("model", round), leader)
            await self.send(leader, ("score", round), await self.evaluate(model, round))
            if self.site == leader:
                scores = await self.gather(("score", round), self.sites)
                await self.commit(round, model, ccwf.Round(contributors=contributors, scores=scores, aggregator=leader))


class Committee(ccwf.ServerSideController):
    """The workflow that job.yaml names. Its annotated attributes are the arguments that job.yaml can set."""

    client = CommitteeClient

    size: int = 3

    def check(self) -> Iterable[tuple[str, str]]:
        if self.size < 1:
            yield "size", f"size must be at least 1, not {self.size}."
        if self.secure:
            yield "", "this workflow cannot be secure: the leader sees each update and score."

    def needs(self) -> set[str]:
        return {"model", "train", "evaluate"}
