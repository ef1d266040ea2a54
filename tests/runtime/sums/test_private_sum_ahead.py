"""A private sum ahead of the loop over the rounds is paid for once, and no sum of a round is taken for one."""

import asyncio
from collections import defaultdict

import pytest

from ccwf.testing import Restart, run_workflow
from tests.runtime.sums.test_private_sum import COST, workflow
from tests.support.chaos.private_watch import watching_private_releases

ROUNDS = 3


def totals_of(loop, faults, sums):
    """Run `loop`, whose `sums` use up the budget, and return the totals that each of their places has had."""
    totals = defaultdict(set)

    async def run(self):
        async def add(label, place):
            total = await self.private_sum(label, "rows", shapes=None, clip=1, rho=COST.rho / sums)
            totals[place].add(float(total["patients"]))

        async def commit(round):
            if self.site == self.sites[-1]:
                await self.commit(round, None, final=round == ROUNDS - 1)
            await asyncio.sleep(10)

        await loop(self, add, commit)

    with watching_private_releases():
        functions = {"rows": lambda value, ctx: []}
        run_workflow(workflow(run, num_rounds=ROUNDS), functions=functions, sites=2, faults=faults)
    return list(totals.values())


@pytest.mark.parametrize("rounds_without_a_sum", [(), (1,)])
@pytest.mark.parametrize("faults", [[Restart("site-1", 1)], [Restart("site-2", 0), Restart("server", 1)]])
def test_a_recovery_returns_the_first_totals_for_nothing(faults, rounds_without_a_sum):
    """After a crash in a round without a sum, that round's first slot is free, and could take a new input."""

    async def loop(self, add, commit):
        await add("patients", "patients")
        await add("scale", "scale")
        for round in self.rounds:
            if round not in rounds_without_a_sum:
                await add("step", round)
            await commit(round)

    sums = 2 + ROUNDS - len(rounds_without_a_sum)
    totals = totals_of(loop, faults, sums)
    assert [len(each) for each in totals] == [1] * sums
    assert len(set.union(*totals)) == sums


@pytest.mark.parametrize("counts_itself", [False, True])
def test_a_sum_that_only_some_rounds_make_is_never_given_an_old_total(counts_itself):
    async def loop(self, add, commit):
        first = self.checkpoint.round + 1 if self.checkpoint else 0
        for round in range(first, ROUNDS) if counts_itself else self.rounds:
            if round != 1:
                await add("score", round)
                await add("step", (round, "step"))
            await commit(round)

    assert len(set.union(*totals_of(loop, [Restart("site-1", 1)], 4))) == 4
