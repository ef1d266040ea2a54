"""A site runs no more job processes at once than its settings allow."""

import asyncio

from ccwf.job.links import BUNDLE
from ccwf.process.job_slots import JobSlots
from ccwf.protocol.order import Order


def test_a_job_waits_for_a_slot_and_a_check_of_links_does_not():
    slots = JobSlots("a", max_jobs=1)

    async def start(job, bundle="0" * 64):
        async def run():
            async with slots.hold(Order(job, "toy", bundle, {}, ("a", "b"), 2, 0, {})):
                await asyncio.Event().wait()

        task = asyncio.create_task(run())
        await asyncio.sleep(0)
        return task

    async def main():
        tasks = [await start("first"), await start("second"), await start("probe", BUNDLE.digest)]
        assert slots.running == {"first", "probe"}
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        assert slots.running == {"second", "probe"}

    asyncio.run(main())
    assert not slots.running
