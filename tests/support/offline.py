"""Running Ray and Flower so that they reach nothing but this machine.

Left alone, Flower reports its use, and Ray probes the cloud providers' metadata services unless it finds a cluster's
configuration in the home directory. For root, a network namespace with only a loopback device makes sure.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

QUIET = {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so Ray uses the loopback address
    "RAY_USAGE_STATS_ENABLED": "0",
}
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
CAN_ISOLATE = sys.platform == "linux" and os.geteuid() == 0


@contextmanager
def offline():
    """Yields the words to put before a command. All that must talk to each other have to descend from that one."""
    with _quiet_variables() as variables:
        isolation = [sys.executable, "-I", __file__] if CAN_ISOLATE else []
        yield ["env", "-u", "RAY_ADDRESS", *(f"{name}={value}" for name, value in variables.items()), *isolation]


@contextmanager
def offline_here():
    """The same for this thread, and for the threads and processes that it starts within the block."""
    with _quiet_variables() as variables, patch.dict(os.environ, variables), ExitStack() as stack:
        os.environ.pop("RAY_ADDRESS", None)
        if CAN_ISOLATE:
            network = stack.enter_context(Path("/proc/thread-self/ns/net").open("rb"))
            stack.callback(ctypes.CDLL(None).setns, network.fileno(), CLONE_NEWNET)
            _leave_the_network()
        yield


@contextmanager
def _quiet_variables():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:  # short, for Ray's socket paths
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        yield QUIET | {"HOME": home, "RAY_TMPDIR": home}


def _leave_the_network():
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        sys.exit(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    _leave_the_network()
    os.execvp(sys.argv[1], sys.argv[1:])
