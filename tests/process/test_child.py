import asyncio

import psutil
import pytest

from ccwf.process.child import spawn


@pytest.mark.parametrize("steps", range(1, 12))
def test_a_start_that_is_cancelled_at_any_step_leaves_no_process(tmp_path, steps):
    async def start():
        async with spawn("ccwf.process.main", tmp_path, {}):
            await asyncio.Event().wait()

    async def cancel_it():
        task = asyncio.create_task(start())
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        assert (await asyncio.wait([task], timeout=10))[0]

    before = set(psutil.Process().children())
    asyncio.run(cancel_it())
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, timeout=10)[1]
