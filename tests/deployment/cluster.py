"""A provisioned project with real daemons on loopback."""

import queue
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack

import yaml

import ccwf
from ccwf.kit.provision import provision
from tests.end_to_end.harness import PATIENCE, started
from tests.support.links import reserved_port

SITES = ("north", "south", "west")
ADMINS = {  # north is in the org `one`, and the other sites in `two`
    "boss": ("one", "project_admin"),
    "lead": ("one", "lead"),
    "other-lead": ("two", "lead"),
    "steward": ("one", "org_admin"),
    "member": ("one", "member"),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Daemon:
    def __init__(self, command):
        self.command, self.lines, self._fresh = command, [], queue.SimpleQueue()
        pipe, command.stderr = command.stderr, None  # or the command would close it under the thread that reads
        self._reader = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._reader.start()

    def _read(self, pipe):
        with pipe:
            for line in pipe:
                self.lines.append(line)
                self._fresh.put(line)
        self._fresh.put(None)

    def output(self):
        """All of it, once the daemon has ended."""
        self._reader.join(PATIENCE)
        return "".join(self.lines)

    def says(self, text):
        """Wait for the next line with `text` in it."""
        while (line := self._fresh.get(timeout=PATIENCE)) is not None:
            if text in line:
                return line
        raise AssertionError(f"the daemon ended before it said {text!r}:\n{''.join(self.lines)}")


class Cluster(ExitStack):
    def __init__(self, directory, sites=SITES):
        super().__init__()
        self.directory, self.kits, self.sites = directory, directory / "kits", sites
        self.port = self.enter_context(reserved_port())
        self.daemons, self._all = {}, []
        self.environments = {}  # of the daemons that do not get this process's, by name
        self.participants = [
            {"name": "hub", "type": "server", "host": "127.0.0.1", "port": self.port},
            *({"name": site, "type": "site", "org": "one" if site == "north" else "two"} for site in sites),
            *({"name": name, "type": "admin", "org": org, "role": role} for name, (org, role) in ADMINS.items()),
        ]
        self.provision()
        self.configure("hub", bind=f"127.0.0.1:{self.port}")
        for site in sites:
            self.configure(site, policy={})

    def provision(self):
        project = self.directory / "project.yml"
        project.parent.mkdir(parents=True, exist_ok=True)
        project.write_text(yaml.safe_dump({"name": "tests", "participants": self.participants}))
        provision(project, self.kits)

    def configure(self, name, **settings):
        """Set keys of a kit's settings.yaml. A site reads its policy and data anew for each job.

        A `policy` has `code: any` unless it says otherwise, so that a test of something else needs no approvals.
        """
        if "policy" in settings:
            settings["policy"] = {"code": "any"} | settings["policy"]
        path = self.kits / name / "settings.yaml"
        path.touch()
        path.write_text(yaml.safe_dump((yaml.safe_load(path.read_text()) or {}) | settings))

    def start(self, *names, wait=True, options=()):
        """By default all. With `wait`, the server must be running or among them."""
        names = names or ("hub", *self.sites)
        for name in names:
            kind = "server" if name == "hub" else "site"
            surroundings = {"stdout": subprocess.DEVNULL, "env": self.environments.get(name)}
            command = self.enter_context(started(kind, self.kits / name, *options, **surroundings))
            self.daemons[name] = Daemon(command)
            self._all.append(self.daemons[name])
        for name in names if wait else ():
            self.daemons[name].says("listens on" if name == "hub" else "is connected")
        return self

    def stop(self, *names, signal=signal.SIGTERM):
        """Returns the exit codes."""
        commands = [self.daemons.pop(name).command for name in names]
        for command in commands:
            command.send_signal(signal)
        return [command.wait(PATIENCE) for command in commands]

    def connect(self, admin="boss"):
        return self.enter_context(ccwf.connect(self.kits / admin, timeout=PATIENCE))

    def __exit__(self, *exception):
        super().__exit__(*exception)
        output = "".join(daemon.output() for daemon in self._all)
        print(output)  # pytest shows it if the test fails
        assert exception[0] or "Traceback" not in output, output[output.find("Traceback") :][:4000]
