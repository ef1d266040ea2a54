import io
import json
import logging
import shutil
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import structlog

from ccwf.logs import job_log
from ccwf.logs.job_log import open_log, read_log
from ccwf.logs.rendering import renderer


def written(directory, *entry, **fields):
    with open_log(directory, "north", "j", 100) as log:
        log.write(*entry, **fields)
    return [json.loads(line) for line in read_log(directory, 10_000).splitlines()]


def test_a_line_has_its_owner_first_and_its_event_level_and_time_last(tmp_path):
    [entry] = written(tmp_path, logging.WARNING, "100% of %s", {"workflow": "swarm"}, round=3)
    assert list(entry) == ["site", "job", "workflow", "round", "event", "level", "timestamp"]
    assert list(entry.values())[:-1] == ["north", "j", "swarm", 3, "100% of %s", "warning"]
    assert datetime.fromisoformat(entry["timestamp"]).tzinfo == UTC


def test_a_child_cannot_replace_the_keys_that_the_daemon_vouches_for(tmp_path):
    fields = dict.fromkeys(["site", "job", "event", "level", "timestamp", "self"], "forged")
    [entry] = written(tmp_path, 999, "real", fields)
    assert "forged" not in entry.values()
    assert entry["level"] == "critical"


def test_debug_entries_are_echoed_but_not_written(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "ccwf")
    assert written(tmp_path, logging.DEBUG, "waiting", round=1) == []
    assert caplog.messages == ["north: waiting round=1"]


def entries_in(directory, limit=2**21):
    return [json.loads(line) for line in read_log(directory, limit).splitlines()]


def test_a_full_disk_costs_only_the_lines_that_do_not_fit(tmp_path, monkeypatch):
    class NearlyFull(io.FileIO):
        def write(self, data):
            if b"lost" in data:
                raise OSError(28, "No space left on device")
            return super().write(data[:200])

    monkeypatch.setattr(job_log, "FileIO", NearlyFull)
    with open_log(tmp_path, "north", "j", 100) as log:
        for event in ("before", "lost", "too long " * 50, "after"):
            log.write(logging.INFO, event)
    assert [entry["event"] for entry in entries_in(tmp_path)] == ["before", "after"]


def test_the_newest_entries_of_all_writers_stay_in_order_within_the_limit(tmp_path):
    with open_log(tmp_path, "north", "j", 1) as first, open_log(tmp_path, "north", "j", 1) as second:
        for number in range(300):
            (second if number % 7 else first).write(logging.INFO, "x" * 10_000, number=number)
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2**20
    entries = entries_in(tmp_path)
    numbers = [entry["number"] for entry in entries if "number" in entry]
    assert numbers == list(range(numbers[0], 300))
    assert len(numbers) > 50
    assert entries[0]["event"] == job_log.DROPPED
    assert entries_in(tmp_path, 500_000) == entries[-50:]


def test_a_log_gives_way_on_a_disk_that_is_filling(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=600_000))
    with open_log(tmp_path, "north", "j", 100) as log:
        for _ in range(300):
            log.write(logging.INFO, "x" * 10_000)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1_400_000


@pytest.fixture
def users_structlog(monkeypatch):
    monkeypatch.setattr(job_log, "_json_renderer", renderer)  # made anew, and so after the user's settings
    structlog.configure(processors=[], wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    with structlog.contextvars.bound_contextvars(patient="Ada"):
        yield dict(structlog.get_config())
    structlog.reset_defaults()


def test_the_users_settings_of_structlog_are_neither_used_nor_changed(tmp_path, users_structlog):
    [entry] = written(tmp_path, logging.INFO, "training")
    assert list(entry) == ["site", "job", "event", "level", "timestamp"]
    assert structlog.get_config() == users_structlog
