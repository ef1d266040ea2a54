"""A small private job, whose rounds each cost a quarter of it."""

from tests.end_to_end.harness import write_job

_CODE = """
class Counting(ccwf.ServerSideController):
    eps: float = 1.0
    num_rounds: int = 4

    def privacy_cost(self):
        return ccwf.PrivacyCost(self.eps, 1e-5)

    class client(ccwf.ClientSideController):
        async def run(self):
            rho = self.settings.privacy_cost().rho / 4
            for round in range(self.checkpoint.round + 1 if self.checkpoint else 0, 4):
                total = await self.private_sum(("count", round), "ones", round, shapes={"n": ()}, clip=1, rho=rho)
                if self.site == self.sites[0]:
                    await self.commit(round, None, output=total)


def ones(round, ctx):
    hold = Path(ctx.params["hold"])
    if round == 1 and hold.exists():
        (hold / ctx.site).touch()
        while hold.exists():
            time.sleep(0.02)
    yield {"n": np.ones(5)}, range(5)
"""


def write_private_job(parent, workflows=({"use": "task:Counting", "name": "count", "eps": 1},)):
    """While the folder `parent`/hold exists, each site waits in round 1, and puts a file with its name there."""
    return write_job(parent, _CODE, workflows, {"hold": str(parent / "hold")}, model=None)
