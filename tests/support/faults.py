"""Real daemons behind links that can be cut, and jobs that can be stopped at a chosen task."""

import os
import shutil
import signal
from collections import Counter
from contextlib import contextmanager

import yaml

from tests.deployment.cluster import Cluster
from tests.support import stateful
from tests.support.links import Link, reserved_port

KINDS = {"swarm": "stateful:GatedSwarm", "cyclic": "stateful:GatedCyclic"}


class FaultyCluster(Cluster):
    """Each site has one `Link` to the server, and one in front of its direct lane."""

    def __init__(self, directory, route):
        super().__init__(directory)
        self._lane_ports = {site: self.enter_context(reserved_port()) for site in self.sites}
        self.uplinks = {site: self.enter_context(Link(self.port)) for site in self.sites}
        self.lanes = {site: self.enter_context(Link(port)) for site, port in self._lane_ports.items()}
        for site in self.sites:
            self.configure(site, server=self.uplinks[site].address)
        self.use(route)

    def use(self, route):
        """A model is fetched from its sender's direct lane, if there is one. For `both`, only south has none."""
        for site, port in self._lane_ports.items():
            lane = {"listen": f"127.0.0.1:{port}", "advertise": self.lanes[site].address}
            direct = {"direct": True, "relay": False, "both": site != "south"}[route]
            self.configure(site, **lane if direct else dict.fromkeys(lane))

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
            self.add_gate(gate)
        shutil.copy(stateful.__file__, self.folder)
        common = {"key_metric": "first", "gates": str(self._gates)}
        document = {
            "model": "stateful:initial_model",
            "executor": {"module": "stateful"},
            "params": {"size": size, "seconds": seconds, "gates": str(self._gates)},
            "workflows": [flow | common | {"use": KINDS[flow["use"]], "name": flow["use"]} for flow in workflows],
        }
        (self.folder / "job.yaml").write_text(yaml.safe_dump(document | keys))

    def add_gate(self, gate):
        os.mkfifo(self._gates / gate)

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
