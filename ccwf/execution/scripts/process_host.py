"""A script that runs as a command. It stays in the job's process group, and so ends with the job at the latest."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ...client import socket_link
from ...client.messages import Setting
from ...errors import Error, shareable
from ...workflow.context import Context
from .host import ScriptHost

TERM_PATIENCE = 1.0  # seconds that a process gets to end, before the next harsher step
TAIL_BYTES = 2**15  # of a command's error output, in which the job's line of a deep traceback is sought
QUOTED_LINES = 8
QUOTED_CHARACTERS = 2000


class ProcessHost(ScriptHost):
    """The host of a script that runs as a command, whose processes call it through a Unix socket."""

    def __init__(self, title: str, setting: Setting, ctx: Context, argv: list[str]) -> None:
        super().__init__(title, setting, ctx)
        self._argv = argv
        self._cwd = Path.cwd()
        self._private = tempfile.TemporaryDirectory(prefix="ccwf-", dir=_short_temporary_path())
        self._directory = Path(self._private.name)
        self._process: subprocess.Popen[bytes] | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._directory / socket_link.SOCKET))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def prepare(self) -> Callable[[], None]:
        (self._directory / socket_link.LAST_ERROR).unlink(missing_ok=True)
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        env = {"PYTHONUNBUFFERED": "1", **os.environ, "PATH": path}
        env |= socket_link.announce(self._directory, self.setting)
        try:
            process = subprocess.Popen(
                self._argv, cwd=self._cwd, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, bufsize=0
            )
        except OSError as error:
            raise Error(f"cannot start {self._argv[0]!r}: {error.strerror}") from None
        self._process = process
        return lambda: self._attend(process)

    def close(self) -> None:
        family = self._family()  # listed first, since a process that outlives its parent cannot be traced
        super().close()
        left = {process for process in psutil.wait_procs(family, TERM_PATIENCE)[1] if _is_alive(process)}
        if left:
            self.warn(f"{self.title} ended before some processes that it had started, and those were stopped")
            _stop(left)
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._private.cleanup()

    def _stop_run(self) -> None:
        family = self._family()
        super()._stop_run()
        _stop(family)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=socket_link.serve, args=(connection, self), daemon=True).start()

    def _attend(self, process: subprocess.Popen[bytes]) -> None:
        """Wait for the command to end. If it fails, raise an Error with its exception or its last lines."""
        tail = bytearray()
        copier = threading.Thread(target=_copy_errors, args=(process, tail), daemon=True)
        copier.start()
        if (code := process.wait()) == 0:
            return
        copier.join(TERM_PATIENCE)  # a descendant may hold the pipe open
        with suppress(FileNotFoundError, ValueError):  # a rank may have been killed as it wrote
            described, outlined = json.loads((self._directory / socket_link.LAST_ERROR).read_bytes())
            raise shareable(Error(described), outlined)
        how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
        output = tail.decode(errors="replace").strip("\n")
        lines = output[-QUOTED_CHARACTERS:].splitlines()[-QUOTED_LINES:]
        error = Error("\n".join([f"{self.title} {how}" + (". Its last lines:" if lines else ""), *lines]))
        raise shareable(error, f"{self.title} {how}{_traceback_outline(output, Path(self.setting.folder))}")

    def _family(self) -> set[psutil.Process]:
        """The running command and all of its descendants."""
        with suppress(psutil.Error):
            if self._process is not None and self._process.returncode is None:
                root = psutil.Process(self._process.pid)
                return {root, *root.children(recursive=True)}
        return set()


def _traceback_outline(output: str, folder: Path) -> str:
    """The type and place of an exception that ended a Python command before `init`, such as an import's.

    The output may hold anything, so only a name like an exception's, right after a traceback's frames, and the name of
    a file of the job are taken.
    """
    tracebacks = re.findall(r'^(  File ".*\n(?:  .*\n)*+)(?:[\w.]+\.)?([A-Za-z]*(?:Error|Exception)\b)?', output, re.M)
    if not tracebacks or not tracebacks[-1][1]:
        return ""
    frames, name = tracebacks[-1]
    places = re.findall(rf'^  File "{re.escape(str(folder))}/(.{{1,200}}\.py)", line (\d+)', frames, re.M)
    own = [f" ({file}:{line})" for file, line in places if (folder / file).is_file()]
    return f": {name}{own[-1] if own else ''}"


def _short_temporary_path() -> str:
    """A directory for temporary files whose path is short, since a socket's path must fit in about 100 bytes."""
    return tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 80 else "/tmp"


def _copy_errors(process: subprocess.Popen[bytes], tail: bytearray) -> None:
    """Pass the command's error output on to our own, and keep its end in `tail`."""
    assert process.stderr is not None
    with process.stderr, open(2, "wb", closefd=False) as log:
        while data := process.stderr.read(2**16):
            tail[:] = (tail + data)[-TAIL_BYTES:]
            log.write(data)
            log.flush()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _stop(processes: set[psutil.Process]) -> None:
    """Terminate the processes, and kill those that do not end in time."""
    for signal in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.Error):
                signal(process)
        processes = set(psutil.wait_procs(processes, TERM_PATIENCE)[1])
