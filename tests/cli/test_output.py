import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.harness import run, write_job

BUFFERED = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}


@pytest.fixture
def full():
    if not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    with Path("/dev/full").open("w") as stream:
        yield stream


def test_output_that_cannot_be_written_fails_the_command_in_one_line(tmp_path, full):
    command = run("check", write_job(tmp_path), stdout=full, env=BUFFERED, code=1)
    assert command.err == "cannot write the output: No space left on device.\n"


def test_a_reader_that_has_left_is_no_error(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert run("check", write_job(tmp_path), stdout=pipe, env=BUFFERED).err == ""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_daemon_goes_on_when_its_log_cannot_be_written(full, log_format):
    code = f"from ccwf.cli.logs import *\nwith daemon_log({log_format!r}): log.info('lost'); print('on')"
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=full).stdout == b"on\n"
