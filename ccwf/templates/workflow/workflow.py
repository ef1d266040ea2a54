"""A workflow of your own. Each round, a few sites train, and a leader averages and has all sites score the result."""

from collections.abc import Iterable

import ccwf


class CommitteeClient(ccwf.TrainingClient):
    """The half of the workflow that runs at each site. After a fault, `run` is called again for the rounds left."""

    settings: "Committee"

    async def run(self) -> None:
        await self.begin()  # sets self.model to the first model, or to the last one that was committed
        for round in self.rounds:
            committee = self.random(round).sample(self.sites, min(self.settings.size, len(self.sites)))
            leader = committee[0]  # all sites have drawn the same committee
            if self.site in committee:
                await self.send(leader, ("update", round), await self.train(self.model, round))
            if self.site == leader:
                self.model, contributors, _ = await self.aggregate(await self.gather(("update", round), committee))
                await self.lead(round, contributors)  # all sites get the model and score it, and it is committed
            else:
                await self.follow(round, leader)


class Committee(ccwf.Training):
    """The workflow that job.yaml names. Its annotated attributes are the arguments that job.yaml can set."""

    client = CommitteeClient

    size: int = 3

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        if self.size < 1:
            yield "size", f"size must be at least 1, not {self.size}."
        if self.secure:
            yield "", "this workflow cannot be secure: the leader sees each update and score."
