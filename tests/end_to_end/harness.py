"""Job folders for tests, and the `ccwf` command as a process that a test can watch."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from tests.end_to_end import toy
from tests.support.processes import still_alive

ROOT = Path(__file__).parents[2]
CCWF = Path(sys.executable).with_name("ccwf")
COMPLETED = "FINISHED:COMPLETED"
PATIENCE = 90  # seconds; only a test that is failing waits this long
_PRELUDE = """\
import ctypes, os, signal, subprocess, sys, time
from pathlib import Path
import numpy as np
import ccwf, toy
from toy import evaluate, initial_model, train
"""


def write_job(parent, code="", workflows=({"use": "swarm"},), params=None, **keys):
    """Write `parent`/job, whose task.py has the functions of `toy` unless `code` defines them again."""
    folder = parent / "job"
    folder.mkdir(parents=True)
    shutil.copy(toy.__file__, folder)
    (folder / "task.py").write_text(_PRELUDE + textwrap.dedent(code))
    document = {
        "name": "toy",
        "model": "task:initial_model",
        "executor": {"module": "task"},
        "params": {"size": toy.SMALL} | (params or {}),
        "workflows": list(workflows),
        "sites": 2,  # so that a deployment does not wait for the sites that a test never starts
    }
    given = {key: value for key, value in (document | keys).items() if value is not None}
    (folder / "job.yaml").write_text(yaml.safe_dump(given, sort_keys=False))
    return folder


def place_of(text, path):
    """The line of `path` that holds `text`, in the form that errors use."""
    (number,) = [number for number, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return f"{path.name}:{number}"


def read_log(workspace, site):
    return [json.loads(line) for line in (workspace / "sites" / site / "log.jsonl").read_text().splitlines()]


def files_in(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class Command(subprocess.Popen):
    """It leads a session, by which the processes that it started are found even once they are orphans."""

    def __init__(self, arguments, **options):
        # A shell makes its background jobs ignore SIGINT, and the command would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            super().__init__(list(map(str, arguments)), text=True, start_new_session=True, **pipes | options)
        finally:
            signal.signal(signal.SIGINT, before)
        self._noted = set()

    def finish(self, patience=PATIENCE):
        self.out, self.err = self.communicate(timeout=patience)
        return self

    def note_descendants(self):
        """Remember them, since those that lead sessions of their own cannot be found later."""
        self._noted |= set(psutil.Process(self.pid).children(recursive=True))

    def survivors(self, within=0):
        found = set(self._noted)
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid:
                    found.add(psutil.Process(pid))
        return still_alive(found, within)


@contextmanager
def started(*arguments, program=CCWF, **options):
    with Command([program, *arguments], **options) as command:
        try:
            yield command
        finally:
            for process in command.survivors():
                with suppress(psutil.Error):
                    process.kill()


def run(*arguments, code=0, patience=PATIENCE, **options):
    """Run a command to its end, which must bring the exit code `code` and no traceback."""
    with started(*arguments, **options) as command:
        command.finish(patience)
    output = f"{command.out}\n{command.err}"
    assert command.returncode == code, f"exit code {command.returncode}, not {code}:\n{output}"
    assert "Traceback" not in output, output
    return command


class Fifo:
    """Single bytes between a test and a job's code. Both ends stay open here, so that neither side's open blocks."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path = str(path)

    def __enter__(self):
        self._reader = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        self._writer = os.open(self.path, os.O_WRONLY)
        return self

    def __exit__(self, *exception):
        os.close(self._reader)
        os.close(self._writer)

    def wait(self, count=1):
        for _ in range(count):
            assert select.select([self._reader], [], [], PATIENCE)[0], f"nothing was written to {self.path}"
            os.read(self._reader, 1)

    def notify(self):
        os.write(self._writer, b".")
