"""The workflow of a private job: its model is the total of its private sums, whose noise is never the same twice."""

import ccwf

CLIP = 2.0


class NoisyClient(ccwf.ClientSideController):
    async def run(self):
        total = self.checkpoint.state["total"] if self.checkpoint else 0.0
        rho = self.settings.privacy_cost().rho / (2 * self.settings.num_rounds + 1)
        is_second = self.settings.num_rounds == 1  # of the job's two workflows, which leaves the model alone
        ahead = await self.private_sum("ahead", "rows", 0.0, shapes={"w": (4,)}, clip=CLIP, rho=rho)  # not in `state`
        for round in self.rounds:
            for label in ("first", "second"):
                sums = await self.private_sum(label, "rows", total, shapes={"w": (4,)}, clip=CLIP, rho=rho)
                total = total + sums["w"]
            if self.site == self.sites[round % len(self.sites)]:
                model = None if is_second else {"w": ahead["w"] + total}
                await self.commit(round, model, state={"total": total}, final=round == self.rounds[-1])
                await self.send(self.sites, ("committed", round), None)
            await self.receive(("committed", round), self.sites[round % len(self.sites)])


class Noisy(ccwf.ServerSideController):
    client = NoisyClient

    def privacy_cost(self):
        return ccwf.PrivacyCost(epsilon=1, delta=1e-5)
