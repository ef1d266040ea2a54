"""What a daemon's process does before it serves."""

import functools
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import zmq

from ccwf.cli.serve import _every_interface
from ccwf.wire.sockets import new_context
from tests.end_to_end.harness import PATIENCE, started

AS_PID_1 = ["unshare", "--pid", "--fork", "--kill-child"]
DAEMON = """
import os, signal, subprocess, sys
from ccwf.cli.daemon_process import become_daemon

become_daemon()
waited_for = {signal.SIGHUP, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, waited_for)
for code in range(20):  # each of these leaves an orphan
    assert subprocess.run(f"true & exit {code}", shell=True).returncode == code
print(os.readlink("/proc/self"), flush=True)  # its id outside the namespace
while signal.sigwait(waited_for) == signal.SIGHUP:
    print("SIGHUP", flush=True)
sys.exit(7)
"""


def can_be_pid_1():
    return sys.platform == "linux" and subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_be_pid_1(), reason="needs the right to make namespaces")
@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_as_pid_1_it_reaps_orphans_keeps_its_childrens_codes_and_passes_on_signals_and_its_own_code(ending):
    with started(*AS_PID_1[1:], sys.executable, "-c", DAEMON, program=AS_PID_1[0]) as command:
        daemon = psutil.Process(int(command.stdout.readline()))
        (first,) = psutil.Process(command.pid).children()
        orphans = set(first.children()) - {daemon}
        assert psutil.wait_procs(orphans, PATIENCE)[1] == []  # a zombie would count as alive
        first.send_signal(signal.SIGHUP)
        assert command.stdout.readline() == "SIGHUP\n"
        if ending == "stopped":
            first.terminate()
        else:
            daemon.kill()
        assert command.wait(PATIENCE) == (7 if ending == "stopped" else 128 + signal.SIGKILL)


def test_zeromqs_own_limit_of_1023_sockets_is_lifted():
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limit[0], 4096), limit[1]))
    try:
        with new_context() as context:
            opened = [context.socket(zmq.DEALER) for _ in range(1100)]
            for each in opened:
                each.close()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)


@pytest.mark.parametrize(
    ("host", "addresses", "bind"),
    [
        ("hub.test", ["fd00::5"], "[::]:8002"),
        ("hub.test", ["fd00::5", "10.0.0.5"], "0.0.0.0:8002"),
        ("hub.test", [], "0.0.0.0:8002"),
        ("10.0.0.5", ["10.0.0.5"], "0.0.0.0:8002"),
        ("[fd00::5]", ["fd00::5"], "[::]:8002"),
    ],
)
def test_a_server_listens_on_ipv6_only_if_its_host_has_no_other_address(monkeypatch, host, addresses, bind):
    numeric = functools.partial(socket.getaddrinfo, flags=socket.AI_NUMERICHOST)

    def look_up(name, port, **options):
        return [entry for address in addresses or [name] for entry in numeric(address, port, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert _every_interface(f"{host}:8002") == bind
