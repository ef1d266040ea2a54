"""Network namespaces in which each site has a slow link of its own, and a round trip may be long.

    site-1, site-2, ... --(limited both ways)-- router --(not limited)-- server

No namespace has a link to the machine's own network. As a program, this module is the router's delay line:

python -m tests.support.shaped_network SECONDS
"""

import fcntl
import json
import os
import secrets
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress

from tests.deployment.cluster import Daemon
from tests.end_to_end.harness import ROOT, started

SERVER = "hub"
_ROUTER = "router"
_DELAY_DEVICE = "delay"
_DELAY_TABLE = 100
# From linux/if_tun.h. With the offloads, TCP's segments pass in batches of up to 64 KiB, which Python keeps up with.
_TUNSETIFF = 0x400454CA
_TUNSETOFFLOAD = 0x400454D0
_IFF_TUN_NO_PI_VNET_HDR = 0x5001
_TUN_F_CSUM_TSO4 = 0x03


def what_is_missing():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    if absent := [program for program in ("ip", "tc") if not shutil.which(program)]:
        return f"not installed: {', '.join(absent)}"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "this machine allows no new namespaces"
    if not os.access("/dev/net/tun", os.W_OK):
        return "there is no /dev/net/tun"
    return None


class ShapedNetwork(ExitStack):
    """The namespaces, within a `with` block. `round_trip` is in seconds, between any two machines."""

    def __init__(self, sites, mbit, round_trip=0):
        super().__init__()
        self._sites = sites
        self._mbit = mbit
        self._round_trip = round_trip
        self._subnets = {name: f"10.72.{number}" for number, name in enumerate((SERVER, *sites))}
        self._prefix = f"ccwf-{secrets.token_hex(3)}"

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._add_router()
            for name in self._subnets:
                self._add_machine(name)
            for site in self._sites:
                self._limit(site)
            if self._round_trip:
                self._add_delay()
            on_failure.pop_all()
        return self

    def address(self, name):
        return f"{self._subnets[name]}.2"

    def inside(self, name):
        """The arguments of `ip` that run a command on that machine."""
        return ["netns", "exec", f"{self._prefix}-{name}"]

    def bytes_sent(self, name):
        return json.loads(self._ip(name, "-json -stats link show uplink"))[0]["stats64"]["tx"]["bytes"]

    def _ip(self, name, words):
        return subprocess.check_output(["ip", "-n", f"{self._prefix}-{name}", *words.split()])

    def _run(self, name, *command):
        subprocess.run(["ip", *self.inside(name), *command], check=True)

    def _add_namespace(self, name):
        subprocess.run(["ip", "netns", "add", f"{self._prefix}-{name}"], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", f"{self._prefix}-{name}"], check=True)
        self._ip(name, "link set lo up")

    def _add_router(self):
        """It does not filter by reverse path, since delayed packets come back from a device that is not their own."""
        self._add_namespace(_ROUTER)
        for setting, value in {"ip_forward": 1, "conf/all/rp_filter": 0, "conf/default/rp_filter": 0}.items():
            self._run(_ROUTER, "sh", "-c", f"echo {value} > /proc/sys/net/ipv4/{setting}")

    def _add_machine(self, name):
        gateway = f"{self._subnets[name]}.1"
        self._add_namespace(name)
        self._ip(_ROUTER, f"link add name {name} type veth peer name uplink netns {self._prefix}-{name}")
        self._ip(_ROUTER, f"address add {gateway}/24 dev {name}")
        self._ip(_ROUTER, f"link set dev {name} up")
        self._ip(name, f"address add {self.address(name)}/24 dev uplink")
        self._ip(name, "link set dev uplink up")
        self._ip(name, f"route add default via {gateway}")

    def _limit(self, site):
        for name, device in ((site, "uplink"), (_ROUTER, site)):
            command = f"tc qdisc add dev {device} root tbf rate {self._mbit}mbit burst 128k latency 100ms"
            self._run(name, *command.split())

    def _add_delay(self):
        """Route all that the machines send through the delay line. Not every kernel has netem, which would do this."""
        command = [*self.inside(_ROUTER), sys.executable, "-m", __name__, self._round_trip / 2]
        Daemon(self.enter_context(started(*command, program="ip", cwd=ROOT))).says("ready")
        self._ip(_ROUTER, f"link set dev {_DELAY_DEVICE} txqueuelen 10000 up")
        self._ip(_ROUTER, f"route add default dev {_DELAY_DEVICE} table {_DELAY_TABLE}")
        for name in self._subnets:
            self._ip(_ROUTER, f"rule add iif {name} table {_DELAY_TABLE}")


def delay_packets(seconds):
    """Make a TUN device, and give each packet that is routed into it back to the kernel `seconds` later."""
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", _DELAY_DEVICE.encode(), _IFF_TUN_NO_PI_VNET_HDR))
    fcntl.ioctl(device, _TUNSETOFFLOAD, _TUN_F_CSUM_TSO4)
    os.nice(-10)  # a real link does not wait for the sites' processors
    print("ready", file=sys.stderr, flush=True)
    flying = deque()
    while True:
        select.select([device], [], [], max(flying[0][0] - time.monotonic(), 0) if flying else None)
        with suppress(BlockingIOError):
            while True:
                flying.append((time.monotonic() + seconds, os.read(device, 2**16 + 64)))
        while flying and flying[0][0] <= time.monotonic():
            os.write(device, flying.popleft()[1])


if __name__ == "__main__":
    delay_packets(float(sys.argv[1]))
