"""`sum` and `private_sum` in a pool, where messages pass by reference and nothing is masked."""

import math

import ccwf
from ccwf.tensors.model_files import read_model

FLOW = """
import ccwf

class Client(ccwf.ClientSideController):
    async def run(self):
        total = self.checkpoint.state["total"] if self.checkpoint else 0.0
        for round in self.rounds:
            given = [1e30, 0.1 + total, -1e30, 0.7][self.sites.index(self.site)]
            total = (await self.sum("total", {"x": given}))["x"]
            if self.site == self.sites[round]:
                await self.commit(round, {"total": total}, state={"total": total})

class Flow(ccwf.ServerSideController):
    client = Client
"""


def test_a_pool_gives_the_exact_sum(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "flow.py").write_text(FLOW)
    (job / "job.yaml").write_text('sites: 4\nworkflows:\n  - {use: "flow:Flow", num_rounds: 2}\n')
    ccwf.simulate(job, workspace=tmp_path / "run", backend="pool")
    [path] = tmp_path.glob("run/sites/site-2/models/last.*")
    assert read_model(path)["total"] == math.fsum([0.1 + math.fsum([0.1, 0.7]), 0.7])


PRIVATE_FLOW = """
import ccwf

def rows(value, ctx):
    for patient in ("one", "two", "one"):
        yield {"x": [value]}, [patient]

class Client(ccwf.ClientSideController):
    async def run(self):
        totals = await self.private_sum("total", "rows", 0.75, shapes={"x": ()}, clip=1, rho=800)
        if self.site == self.sites[0]:
            await self.commit(0, None, output=float(totals["x"]))

class Flow(ccwf.ServerSideController):
    client = Client

    def site_functions(self):
        return {"rows": rows}

    def privacy_cost(self):
        return ccwf.PrivacyCost(1000, 1e-5)
"""


def test_a_pool_gives_the_private_sum_of_a_workflows_own_function(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "noisy.py").write_text(PRIVATE_FLOW)
    (job / "job.yaml").write_text('sites: 4\nworkflows:\n  - {use: "noisy:Flow", name: noisy}\n')
    total = ccwf.simulate(job, workspace=tmp_path / "run", backend="pool").output("noisy")
    assert 0 < abs(total - 4 * 1.75) < 0.4  # eight standard deviations
