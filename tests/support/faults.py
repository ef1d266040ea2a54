"""Real daemons behind links that can be cut, and jobs that can be stopped at a chosen task."""

import math
import os
import shutil
import signal
import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from select import select

import yaml

from tests.deployment.cluster import Cluster, free_port
from tests.support import stateful

KINDS = {"swarm": "stateful:GatedSwarm", "cyclic": "stateful:GatedCyclic"}


class Link:
    """A TCP proxy on loopback."""

    def __init__(self, port):
        self._target, self._listener = ("127.0.0.1", port), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._open, self._lingering, self._threads = set(), {}, []
        self._up, self.carried = True, 0
        self._limit, self._on_limit = math.inf, None

    def __enter__(self):
        self._stop, self._stopped = socket.socketpair()
        self._start(self._accept)
        return self

    def __exit__(self, *exception):
        self._stop.close()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in (self._stopped, self._listener, *self._lingering.values()):
            end.close()

    def cut(self):
        self._up = False
        for end in list(self._open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._up = True

    def after(self, count, callback):
        """Call `callback` once, when `count` more bytes have passed."""
        self._on_limit, self._limit = callback, self.carried + count

    def linger(self):
        """From now on the target never learns that one of the present connections has ended."""
        for far in list(self._open):
            with suppress(OSError):
                self._lingering[far] = far.dup()

    def _start(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        while self._stopped not in select([self._listener, self._stopped], [], [])[0]:
            self._start(self._carry, self._listener.accept()[0])

    def _carry(self, near):
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            self._open.add(far)
            try:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self._up:
                    for source in select([near, far], [], [])[0]:
                        if not (data := source.recv(2**16)):
                            return
                        (far if source is near else near).sendall(data)
                        self.carried += len(data)
                    if self.carried >= self._limit:
                        self._limit = math.inf
                        self._on_limit()
            finally:
                self._open.remove(far)


class FaultyCluster(Cluster):
    """Each site has one `Link` to the server, and one in front of its direct lane."""

    def __init__(self, directory, route):
        super().__init__(directory)
        self._lane_ports = {site: free_port() for site in self.sites}
        self.uplinks = {site: self.enter_context(Link(self.port)) for site in self.sites}
        self.lanes = {site: self.enter_context(Link(port)) for site, port in self._lane_ports.items()}
        for site in self.sites:
            self.configure(site, server=self.uplinks[site].address)
        self.use(route)

    def use(self, route):
        for site, port in self._lane_ports.items():
            lane = {"listen": f"127.0.0.1:{port}", "advertise": self.lanes[site].address}
            self.configure(site, **lane if route == "direct" else dict.fromkeys(lane))

    def kill(self, *names):
        self.stop(*names, signal=signal.SIGKILL)

    def cut(self, site):
        self.uplinks[site].cut()
        self.lanes[site].cut()

    def mend(self, site):
        self.uplinks[site].mend()
        self.lanes[site].mend()


class GatedJob:
    """A job folder with the code of `stateful`. It stops at each of `gates`, which are named `<site>-<round>`."""

    def __init__(self, parent, *workflows, gates=(), size=100_000, seconds=0, **keys):
        self.folder, self._gates = parent / "job", parent / "gates"
        self.folder.mkdir(parents=True)
        self._gates.mkdir()
        for gate in gates:
            os.mkfifo(self._gates / gate)
        shutil.copy(stateful.__file__, self.folder)
        common = {"key_metric": "first", "gates": str(self._gates)}
        document = {
            "model": "stateful:initial_model",
            "executor": {"module": "stateful"},
            "params": {"size": size, "seconds": seconds, "gates": str(self._gates)},
            "workflows": [flow | common | {"use": KINDS[flow["use"]], "name": flow["use"]} for flow in workflows],
        }
        (self.folder / "job.yaml").write_text(yaml.safe_dump(document | keys))

    @contextmanager
    def held_at(self, gate):
        """Waits until the job is there, and lets it go on afterwards. Writing `fail` to the pipe makes it raise."""
        with (self._gates / gate).open("wb", buffering=0) as pipe:
            (self._gates / gate).unlink()
            yield pipe

    def trained(self):
        """How often `train` was called, by site and round."""
        lines = map(str.split, (self._gates / "trained").read_text().splitlines())
        return Counter((site, int(round)) for site, round in lines)
