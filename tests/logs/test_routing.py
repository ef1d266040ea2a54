import asyncio
import logging
from pathlib import Path

import pytest

from ccwf.codec import decode, encode
from ccwf.logs import log, log_fields
from ccwf.logs.routing import MAX_TEXT, route_logs
from ccwf.protocol.messages import LogLine


@pytest.fixture
def entries():
    found = []
    with route_logs(lambda *entry: found.append(entry)):
        yield found


def test_a_program_gets_sentences_and_fields_from_the_standard_logger(caplog):
    log.warning("%s is late", "north", site="north")
    [record] = caplog.records
    assert (record.name, record.message, record.fields) == ("ccwf.engine", "north is late", {"site": "north"})
    assert record.pathname == __file__


def test_a_traceback_has_a_field_of_its_own(entries):
    try:
        raise ValueError("on purpose")
    except ValueError:
        log.exception("it failed", job="j")
    [(level, event, fields)] = entries
    assert (level, event, fields["job"]) == (logging.ERROR, "it failed", "j")
    assert fields["exception"].startswith("Traceback")
    assert fields["exception"].endswith("ValueError: on purpose")


def test_the_fields_of_a_block_reach_its_tasks_and_no_others(entries):
    async def run(job):
        with log_fields(job=job):
            await asyncio.create_task(later())

    async def later():
        await asyncio.sleep(0)
        log.info("here", round=1)

    async def both():
        await asyncio.gather(run("a"), run("b"))

    asyncio.run(both())
    log.info("after")
    assert [fields for _, _, fields in entries] == [{"job": "a", "round": 1}, {"job": "b", "round": 1}, {}]


def test_any_entry_fits_through_a_pipe():
    entries = []
    with route_logs(lambda *entry: entries.append(entry)):  # not the fixture: pytest cannot report what it captures
        log.error("%s", "x" * MAX_TEXT + "\udc80", path=Path("a\udc80"), round=None)
    line = decode(encode(LogLine(*entries[0])), LogLine)
    assert (len(line.event), line.fields) == (MAX_TEXT, {"path": "a?", "round": None})


def test_the_last_of_overlapping_routes_gives_the_logger_back(caplog):
    found = []
    first = route_logs(lambda *entry: None)
    with route_logs(lambda level, event, fields: found.append(event)):
        first.close()
        log.debug("routed")
    log.debug("below the program's level")
    log.warning("the program's")
    assert (found, caplog.messages[-1:]) == (["routed"], ["the program's"])
    assert logging.getLogger("ccwf.engine").level == logging.NOTSET
