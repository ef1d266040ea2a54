"""What every backend promises, as a workflow. It is copied into a job folder, and an assertion in it fails that job.

The job's functions are those of conformance_task.py.
"""

import asyncio

import numpy as np

import ccwf
from ccwf import Message


class Client(ccwf.ClientSideController):
    def configure(self):
        self.heard = []

    async def answer(self, task, content):
        self.heard.append(task)
        match task:
            case "fail":
                raise KeyError(content)
            case "hold":
                await self.receive("go", self.sites[0])
            case "release":
                await self.send(content, "go", None)
            case "heard":
                return self.heard
            case "train":
                return [(await self.train({"w": np.zeros(1)}, content)).score.metrics for _ in range(2)]
            case "score":
                return (await self.train({"w": np.zeros(1)}, content)).score
            case "send":
                await self.send(self.sites[1], "large", bytes(content))
        return self.site, content


async def replies_come_in_the_order_of_the_messages(grid):
    replies = await grid.send_and_receive([Message(site, "echo", n) for n, site in enumerate(reversed(grid.sites))])
    assert [(reply.site, reply.content, reply.error) for reply in replies] == [
        (site, (site, n), None) for n, site in enumerate(reversed(grid.sites))
    ]


async def arrays_and_models_of_any_size_travel_as_copies(grid):
    array = np.arange(300_000.0)
    ids = await grid.push_messages(
        [Message(grid.sites[1], "echo", {"array": array, "model": ccwf.Model({"w": array})})]
    )
    array[:] = 0
    [reply] = await grid.pull_messages(ids, timeout=None)
    assert reply.content[1]["array"][-1] == (await reply.content[1]["model"].weights())["w"][-1] == 299_999


async def a_sites_error_is_its_reply_or_with_check_an_exception(grid):
    messages = [Message(grid.sites[0], "echo"), Message(grid.sites[1], "fail", "no table")]
    good, bad = await grid.send_and_receive(messages)
    assert (good.error, bad.content) == (None, None)
    assert bad.error.startswith("KeyError: 'no table' (conformance.py:")
    raised = (await asyncio.gather(grid.send_and_receive(messages, check=True), return_exceptions=True))[0]
    assert (raised.site, str(raised)) == (grid.sites[1], bad.error)


async def pulling_gives_each_reply_once_and_only_when_it_has_come(grid):
    first, second = grid.sites[:2]
    ids = await grid.push_messages([Message(second, "hold")])
    assert await grid.pull_messages(ids) == await grid.pull_messages(ids, timeout=0.05) == []
    await grid.send_and_receive([Message(first, "release", second)])
    assert [reply.id for reply in await grid.pull_messages(ids, timeout=None)] == ids
    assert await grid.pull_messages(ids, timeout=None) == []


async def a_message_that_outlives_its_ttl_is_an_error_and_is_never_begun(grid):
    first, second = grid.sites[:2]
    await grid.push_messages([Message(second, "hold")])
    [expired] = await grid.send_and_receive([Message(second, "stale", ttl=0.05)])
    assert "ttl" in expired.error
    assert await grid.send_and_receive([Message(second, "late")], timeout=1) == []
    await grid.send_and_receive([Message(first, "release", second)])
    [heard] = await grid.send_and_receive([Message(second, "heard", ttl=60)])
    assert heard.content[-3:] == ["hold", "late", "heard"]


async def nothing_is_sent_if_one_message_is_for_a_stranger_or_has_an_impossible_ttl(grid):
    site = grid.sites[0]
    for wrong in (Message("nobody", "echo"), Message(site, "echo", ttl=np.nan)):
        [raised] = await asyncio.gather(grid.push_messages([Message(site, "unsent"), wrong]), return_exceptions=True)
        assert isinstance(raised, ccwf.Error)
    [heard] = await grid.send_and_receive([Message(site, "heard")])
    assert "unsent" not in heard.content


async def a_message_has_at_most_16_mib_besides_its_arrays(grid):
    fits, over = await grid.send_and_receive([Message(grid.sites[0], "send", n * 2**20) for n in (15, 17)])
    assert (fits.error, "over 16 MiB" in over.error) == (None, True)


async def each_train_runs_and_finds_only_what_its_own_site_left(grid):
    draws = np.random.RandomState(5).random(4)
    for round in range(2):
        replies = await grid.send_and_receive([Message(site, "train", round) for site in grid.sites], check=True)
        for number, reply in enumerate(replies):
            for call, found in enumerate(reply.content, 2 * round):
                own = dict.fromkeys(["variable", "helper", "file", "file_beside_module", "environment"], number)
                assert found == own | {"calls": call + 1, "draw": draws[call], "workdir": 1}, (reply.site, found)


async def metrics_pool_and_the_server_gets_no_histogram(grid):
    replies = await grid.send_and_receive([Message(site, "score", 2) for site in grid.sites], check=True)
    assert not any(reply.content.pooled["auc"].histogram for reply in replies)
    scores = await grid.pool({reply.site: reply.content for reply in replies})
    assert ccwf.Round(scores=scores).metrics == {"auc": 6 / 9, "sites": 3}  # though each site's own AUC is 1


CHECKS = [
    replies_come_in_the_order_of_the_messages,
    arrays_and_models_of_any_size_travel_as_copies,
    a_sites_error_is_its_reply_or_with_check_an_exception,
    pulling_gives_each_reply_once_and_only_when_it_has_come,
    a_message_that_outlives_its_ttl_is_an_error_and_is_never_begun,
    nothing_is_sent_if_one_message_is_for_a_stranger_or_has_an_impossible_ttl,
    a_message_has_at_most_16_mib_besides_its_arrays,
    each_train_runs_and_finds_only_what_its_own_site_left,
    metrics_pool_and_the_server_gets_no_histogram,
]


class Conformance(ccwf.ServerSideController):
    client = Client
    aggregates_on_server = True

    async def sub_flow(self, grid):
        for round, check in zip(grid.rounds, CHECKS, strict=True):
            await check(grid)
            await grid.commit(round, None, final=check is CHECKS[-1])
