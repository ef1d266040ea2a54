"""A job with no model. `count` commits a value, `table` commits files made from it, and `check` reads those."""

from tests.end_to_end.harness import write_job

SECRET = "ALPHA-" + "omega"  # the job's code travels, and so does not spell it out
FILES = ["empty", "large.bin", "seen/by site.txt"]
CODE = """
from ccwf.workflow.output_files import OutputFiles


def read_count(value, ctx):
    counted = ctx.results["count"]
    assert list(ctx.results) == ["count"] and counted["large"].sum() == 2**20
    counted["large"][:] = 0  # which the next task must not see
    return {"examples": 1, "secret": counted["secret"], "fail": ctx.params["fail"]}


def read_table(value, ctx):
    assert ctx.results["table"]["empty"] == b""


class CountClient(ccwf.ClientSideController):
    async def run(self):
        if self.site == self.sites[0]:
            for round in self.rounds:
                output = {"round": round, "secret": "ALPHA-" + "OMEGA".lower(), "large": np.ones(2**20, np.float32)}
                await self.commit(round, None, output=output if round < 2 else None)


class TableClient(ccwf.ClientSideController):
    async def run(self):
        await self.call("read_count", None, 0)
        read = await self.call("read_count", None, 0)
        await self.send(self.sites[0], "read", None)
        if self.site == self.sites[0]:
            await self.gather("read", self.sites)
            text = f"{read['secret']} at both".encode()
            files = {"seen/by " + "site.txt".lower(): text, "empty": b"", "large.bin": bytes(5 * 2**20)}
            await self.commit(0, None, output=OutputFiles(files))
            if read["fail"]:
                raise ValueError("after the commit")


class CheckClient(ccwf.ClientSideController):
    async def run(self):
        await self.call("read_table", None, 0)


class Count(ccwf.ServerSideController):
    client = CountClient


class Table(ccwf.ServerSideController):
    client = TableClient


class Check(ccwf.ServerSideController):
    client = CheckClient
"""


def write(parent, **keys):
    workflows = [
        {"use": "task:Count", "name": "count", "num_rounds": 3, "result_clients_policy": "ANY"},
        {"use": "task:Table", "name": "table"},
        {"use": "task:Check", "name": "check"},
    ]
    return write_job(parent, CODE, workflows, {"fail": False}, model=None, **keys)
