"""What tests do by hand: hold a job in its training step, and speak to the server without a daemon or the API."""

import fcntl
import os
import secrets
from contextlib import ExitStack, contextmanager

import psutil
import zmq
from msgspec import Raw

from ccwf.codec import decode, encode
from ccwf.kit.kit import open_kit
from ccwf.protocol.requests import Readiness
from ccwf.wire.releases import VERSION
from ccwf.wire.rpc import _RpcReply, _RpcRequest
from tests.end_to_end.harness import PATIENCE, Fifo, write_job

_HELD = """
import fcntl

def train(weights, ctx):
    if ctx.round >= ctx.params["held_round"]:
        Path(ctx.params["entered"]).write_bytes(b".")
        with open(ctx.params["lock"]) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
    return toy.train(weights, ctx)
"""


class Held(ExitStack):
    """A swarm job. From `held_round` on, its sites signal `entered` in each round, and wait for `release`."""

    def __init__(self, directory, sites=("north", "south"), rounds=1, held_round=0, **params):
        super().__init__()
        directory.mkdir(exist_ok=True)
        self.entered = self.enter_context(Fifo(directory / "entered"))
        self._lock = self.enter_context((directory / "lock").open("w"))
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        params |= {"entered": self.entered.path, "lock": self._lock.name, "held_round": held_round}
        self.folder = write_job(directory, _HELD, [{"use": "swarm", "num_rounds": rounds}], params, sites=list(sites))

    def release(self):
        fcntl.flock(self._lock, fcntl.LOCK_UN)


def job_processes(cluster):
    return [child for daemon in cluster.daemons.values() for child in psutil.Process(daemon.command.pid).children()]


def refusals(admin):
    trail = admin.get_audit_trail(10_000)
    return [(entry["who"], entry["action"], entry["target"]) for entry in trail if "refused" in entry["outcome"]]


@contextmanager
def policy(cluster, site, **rules):
    cluster.configure(site, policy=rules)
    try:
        yield
    finally:
        cluster.configure(site, policy={})


class Caller(ExitStack):
    """A bare connection with a kit's keys, or with `keys` in their place, which sends whatever it is given."""

    def __init__(self, cluster, name, kind, channel=None, keys=None):
        super().__init__()
        kit = open_kit(cluster.kits / name, kind)
        self.identity, keys = kit.identity, keys or kit.identity.curve
        self.socket = self.enter_context(self.enter_context(zmq.Context()).socket(zmq.DEALER))
        self.socket.linger, self.socket.rcvtimeo, self.socket.reconnect_ivl = 0, PATIENCE * 1000, -1
        self.socket.curve_serverkey, self.socket.routing_id = kit.server_key, b"r" + os.urandom(16)
        self.socket.curve_publickey, self.socket.curve_secretkey = keys.public, keys.secret
        self.ended = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self.callback(self.ended.close, 0)
        self.callback(self.socket.disable_monitor)
        self.socket.connect(f"tcp://127.0.0.1:{cluster.port}")
        if channel:
            self.socket.send(f"H{VERSION} {channel}".encode())
            assert self.socket.recv() == b"W"

    def send(self, message):
        self.socket.send(b"D" + encode(message))

    def receive(self, kind):
        while (data := self.socket.recv())[:1] != b"D":
            pass
        return decode(data[1:], kind)

    def request(self, request):
        self.send(_RpcRequest(secrets.randbits(63), Raw(encode(request))))

    def ask(self, request):
        """The reply's error, as its kind and text, or None."""
        self.request(request)
        return self.receive(_RpcReply).error

    def accept_offer(self):
        """Answer the server's next request as a site that is ready for the job."""
        self.send(_RpcReply(self.receive(_RpcRequest).id, Raw(encode(Readiness("ready")))))

    def flush(self):
        """Return once the server has read all that was sent."""
        self.socket.send(b"P")
        while self.socket.recv() != b"P":
            pass
