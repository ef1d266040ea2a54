"""SCAFFOLD (Karimireddy et al., 2020): control variates keep each site's local steps from drifting to its own optimum.

The global variate is in `self.state`, and each site's own in its `ctx.state`. Neither is in the model.
"""

from collections.abc import Iterable
from typing import Any

import ccwf


class ScaffoldClient(ccwf.TrainingClient):
    """The half of the workflow that runs at each site. After a fault, `run` is called again for the rounds left."""

    settings: "Scaffold"

    async def run(self) -> None:
        await self.begin()
        for round in self.rounds:
            leader = self.sites[round % len(self.sites)]
            control = self.state.get("control", {})
            reply = await self.call("local_steps", {"model": self.model, "control": control}, round)
            await self.send(leader, ("reply", round), reply)
            if self.site == leader:
                replies = await self.gather(("reply", round), self.sites)
                await self._step(replies)
                await self.lead(round, {site: ccwf.Score(reply["examples"]) for site, reply in replies.items()})
            else:
                await self.follow(round, leader)

    async def _step(self, replies: dict[str, Any]) -> None:
        """Move the model by the mean of the sites' changes, and make the mean of their variates the global one.

        That leaves out a lost site's variate. It would never be renewed, and would pull the model aside for good.
        """
        examples = sum(reply["examples"] for reply in replies.values())

        def mean(key: str, name: str) -> Any:
            return sum(reply["examples"] / examples * reply[key][name] for reply in replies.values())

        weights = await self.model.weights()
        self.model = {name: weights[name] + self.settings.global_lr * mean("change", name) for name in weights}
        self.state["control"] = {name: mean("control", name) for name in weights}


class Scaffold(ccwf.Training):
    """The workflow that job.yaml names. `key_metric`, `patience` and the like come from `ccwf.Training`."""

    client = ScaffoldClient

    global_lr: float = 1.0

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        if self.global_lr <= 0:
            yield "global_lr", f"global_lr must be more than 0, not {self.global_lr:g}."
        if self.secure:
            yield "", "this workflow cannot be secure: the leader sees each site's changes."

    def needs(self) -> set[str]:
        return super().needs() - {"train"} | {"call:local_steps"}
