"""A job waits for room on a site's disk, and a daemon that lacks room can be started again."""

import asyncio
import errno
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from ccwf.cli.exit_codes import exit_code
from ccwf.errors import ConfigError, Error
from ccwf.job_store.opening import open_server_store
from ccwf.kit.files import locked
from ccwf.kit.settings import SiteSettings
from ccwf.protocol.messages import Died
from ccwf.protocol.policy import SiteRules
from ccwf.site.approval.held_job import AdmittedJob, HeldJob
from ccwf.site.approval.signals import woken_by_console
from ccwf.site.job_room import JobRoom
from ccwf.storage import room
from ccwf.storage.room import MIB, RECHECK, RoomWatch, Space
from tests.server.test_jobs import open_jobs, submit
from tests.site.test_intake import LEAD, Site
from tests.support.clock import on_fake_clock


class Disk:
    """What the operating system says of every disk."""

    def __init__(self):
        self.total = 8 * MIB
        self.free = 0
        self.looks = 0

    def usage(self, path):
        self.looks += 1
        return self


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", (disk := Disk()).usage)
    return disk


def no_space(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def site_in(state, **settings):
    site = Site(state)
    site.settings = SiteSettings(**{"policy": SiteRules(code="any")} | settings)
    site.room = site.admission._room = JobRoom(state, RoomWatch(state, site.intake.reconsider_all, asyncio.create_task))
    return site


@pytest.mark.parametrize(("total", "reserve"), [(8, 1), (24, 1.2), (1000, 50), (10**6, 256)])
def test_the_reserve_follows_the_size_of_the_disk_unless_it_is_set(total, reserve):
    assert Space(total * MIB, 0).reserve(None) == pytest.approx(reserve * MIB, abs=1)
    assert Space(total * MIB, 0).reserve(3) == 3 * MIB


@on_fake_clock
async def test_a_job_waits_with_the_figures_and_is_asked_for_again_once_it_fits(tmp_path, disk):
    site = site_in(tmp_path)
    order = site.order()
    site.room.note_offer(order.job, MIB)
    disk.free = 2 * MIB
    answer = await site.offer(order)
    assert (answer.state, answer.reason) == ("no_room", "its disk has 2.0 MiB free, and the job needs 3.0 MiB")
    await asyncio.sleep(100 * RECHECK)
    assert site.asked_again.empty()
    disk.free = 3 * MIB
    await asyncio.wait_for(site.asked_again.get(), 2 * RECHECK)
    assert (await site.offer(order)).state == "ready"
    looks = disk.looks
    await asyncio.sleep(100 * RECHECK)
    assert disk.looks == looks


@on_fake_clock
async def test_a_tolerant_job_that_has_started_takes_the_site_in_when_it_has_room(tmp_path, disk, monkeypatch):
    async def run_process(self, inbox, tell):
        return Died("it has run")

    monkeypatch.setattr(AdmittedJob, "run_process", run_process)
    site = site_in(tmp_path)
    order = site.order()
    held = site.admission.accept(order.job, LEAD.sign(order))
    assert isinstance(held, HeldJob)
    told = []
    running = asyncio.create_task(held.run_process(asyncio.Queue(), told.append))
    await asyncio.sleep(10 * RECHECK)
    assert "a takes no part while it waits (its disk has 0.0 MiB free" in told[0].message
    assert not running.done()
    disk.free = MIB
    assert (await running).reason == "it has run"


@on_fake_clock
async def test_a_job_that_has_begun_is_not_held_up_and_a_resume_needs_a_checkpoint_more(tmp_path, disk):
    site = site_in(tmp_path, min_free_mib=5)
    order = site.order()
    disk.free = 5 * MIB
    assert isinstance(site.admission.accept(order.job, signed := LEAD.sign(order)), AdmittedJob)
    (tmp_path / "jobs" / order.job / "recovery").mkdir()
    (tmp_path / "jobs" / order.job / "recovery/checkpoint-v1-r0").write_bytes(bytes(MIB))
    disk.free = 0
    assert site.admission.consider(order.job, signed).state == "ready"
    assert "needs 6.0 MiB" in site.room.lack(order, 5).reason


@on_fake_clock
async def test_no_files_are_fetched_for_approval_onto_a_disk_without_room(tmp_path, disk):
    site = site_in(tmp_path, policy=SiteRules())
    assert (await site.offer(site.order())).state == "no_room"
    assert "bundle" not in site.files()


@on_fake_clock
async def test_a_write_that_finds_the_disk_full_makes_the_job_wait_and_does_not_end_it(tmp_path, disk, monkeypatch):
    site = site_in(tmp_path)
    order = site.order()
    disk.free = disk.total  # as under a quota
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        assert (await site.offer(order)).reason == "its disk is full, or cannot be written"
    await site.asked_again.get()
    assert (await site.offer(order)).state == "ready"


def test_a_job_waits_for_room_at_the_server_too(tmp_path, disk, monkeypatch):
    async def story():
        disk.free = disk.total
        async with open_jobs(tmp_path) as server:
            server.jobs._min_free_mib = 2
            disk.free = MIB
            job = submit(server.jobs)
            (info,) = server.jobs.describe()
            assert info.waiting_for == {"server": "its disk has 1.0 MiB free, and the job needs 2.0 MiB"}
            page = await server.jobs.page(job, 0, None)
            disk.free = 2 * MIB
            while job.order.job not in server.jobs.runs:
                page = await server.jobs.page(job, page.next, page.tick)

    monkeypatch.setattr(room, "RECHECK", 0)
    asyncio.run(story())


def full_database(*arguments, **options):
    error = sqlite3.OperationalError("database or disk is full")
    error.sqlite_errorcode = sqlite3.SQLITE_FULL
    raise error


@pytest.mark.parametrize(
    ("module", "name", "fault", "start"),
    [
        (os, "open", no_space, lambda state: locked(state, "").__enter__()),
        (os, "mkfifo", no_space, lambda state: woken_by_console(state, None).__enter__()),
        (Path, "touch", no_space, lambda state: open_server_store(state, None)),
        (sqlite3, "connect", full_database, lambda state: open_server_store(state, None)),
    ],
    ids=["lock", "pipe", "new store", "store"],
)
def test_a_daemon_that_finds_its_disk_full_exits_so_that_it_is_tried_again(
    tmp_path, monkeypatch, module, name, fault, start
):
    with monkeypatch.context() as patch, pytest.raises(Error) as raised:
        patch.setattr(module, name, fault)
        start(tmp_path)
    assert exit_code(raised.value) == 1
    assert exit_code(ConfigError("a typo")) == 2


def test_a_starting_server_frees_the_room_of_uploads_that_were_cut_off(tmp_path):
    async def start():
        async with open_jobs(tmp_path):
            pass

    asyncio.run(start())
    (partial := tmp_path / "bundles" / f"{'0' * 64}.{'1' * 16}").touch()
    asyncio.run(start())
    assert not partial.exists()
