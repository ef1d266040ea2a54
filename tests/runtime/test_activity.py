import asyncio

import pytest

from ccwf.runtime.activity import ActivityTracker, crowd_delay
from tests.support.clock import on_fake_clock


@pytest.mark.parametrize(
    ("sites", "progress_timeout", "count"), [(100, 3600, 30), (1000, 3600, 30), (10_000, 3600, 3), (10_000, 5, 30)]
)
@on_fake_clock
async def test_the_more_sites_share_a_process_the_rarer_their_reports_but_always_in_time(
    sites, progress_timeout, count
):
    reports = []
    tracker = ActivityTracker(1, reports.append, crowd_delay(sites, progress_timeout))
    for _ in range(6100):
        with tracker.doing("code", "training"):
            await asyncio.sleep(0.01)
    assert len(reports) == count
