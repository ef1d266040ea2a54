"""Starting many job processes at the price of one: a process imports the engine once, and forks them.

That process opens no socket of ZeroMQ's and starts no thread, as neither survives a fork, and it never sees a job's
code or keys.
"""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from .environment import python_command, with_environment

CAN_FORK = sys.platform == "linux"  # macOS's system libraries are not safe to use after a fork
LIBRARIES = ("torch", "sklearn", "pandas", "scipy")  # slow to import, and safe to fork before they are used


class ForkServer:
    """A handle on the process that forks a simulation's job processes."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests

    def fork(self, cwd: Path, environment: Mapping[str, str], pipe: int, output: int) -> socket.socket:
        """Start a job process. Returns a socket that gives the child's id, and then its exit code, as 4 bytes each."""
        ours, theirs = socket.socketpair()
        with theirs:
            request = json.dumps([str(cwd), dict(environment)]).encode()
            socket.send_fds(self._requests, [request], [pipe, output, theirs.fileno()])
        return ours


@contextmanager
def open_fork_server(environment: Mapping[str, str], libraries: Sequence[str]) -> Iterator[ForkServer | None]:
    """Start a fork server that imports `libraries` too. Gives None on a system where forking is not safe."""
    if not CAN_FORK:
        yield None
        return
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        process = subprocess.Popen(
            [*python_command(f"{__package__}.fork_server_main"), str(theirs.fileno()), *libraries],
            env=with_environment(environment),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        theirs.close()
        try:
            yield ForkServer(ours)
        finally:
            process.kill()
            process.wait()
