import io
import json
import logging
from datetime import UTC, datetime

import pytest
import structlog

from ccwf.logs import job_log
from ccwf.logs.job_log import JobLog, open_log, read_log
from ccwf.logs.rendering import renderer


def written(directory, *entry, **fields):
    with open_log(directory, "north", "j") as log:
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


def test_a_full_disk_costs_only_the_line():
    class Full:
        def write(self, data):
            attempts.append(data)
            raise OSError(28, "No space left on device")

    attempts = []
    JobLog(Full(), "north", "j").write(logging.INFO, "lost")
    assert len(attempts) == 1


def test_a_line_that_only_partly_fits_leaves_the_others_whole(tmp_path):
    class NearlyFull(io.FileIO):
        def write(self, data):
            return super().write(data[:200])

    with NearlyFull(tmp_path / job_log.LOG_FILE, "ab") as file:
        for event in ("before", "too long " * 50, "after"):
            JobLog(file, "north", "j").write(logging.INFO, event)
    assert [json.loads(line)["event"] for line in read_log(tmp_path, 10_000).splitlines()] == ["before", "after"]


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
