"""The soak's machines: real daemons, each with a file system of its own, and what can be done to them."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from ccwf.disk import remove_tree
from tests.support.faults import FaultyCluster

SERVER = "hub"
DISK = "2g"  # a tmpfs takes memory only for what it holds
RESTART_DELAY = 5  # seconds, at most
_INSIDE = "CCWF_SOAK_NAMESPACES"


def enter_namespaces():
    """Run this command again with mounts and process ids of its own, so that nothing it makes outlives it."""
    if _INSIDE in os.environ:
        return
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    reaper = ["sh", "-c", '"$@"; exit $?', "sh"]  # as process 1, it collects the orphans of killed daemons
    os.execvpe("unshare", [*unshare, *reaper, *sys.orig_argv], os.environ | {_INSIDE: "1", "OMP_NUM_THREADS": "1"})


def cpu_seconds():
    """Of all processes in these namespaces, those that have ended included."""
    total = 0
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Machines(FaultyCluster):
    """A cluster whose daemons keep their state on a tmpfs each. It works only within `enter_namespaces`."""

    def __init__(self, directory):
        super().__init__(directory, "direct")
        self.names = (SERVER, *self.sites)
        for name in self.names:
            self._disk(name).mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK},mode=700", name, self._disk(name)], check=True)
            self.callback(subprocess.run, ["umount", "--lazy", self._disk(name)], check=True)
            self.configure(name, state=str(self._disk(name)))
        self.given_up = None
        """Says which daemon has exited for good, if one has."""

    @contextmanager
    def as_under_systemd(self):
        """Start each daemon again that exits by itself, if the unit of the manual would."""

        def restart_exited(*_):
            for name, daemon in list(self.daemons.items()):
                if (code := daemon.command.poll()) in (0, 2):
                    self.given_up = f"{name} has exited with {code}, so systemd would not start it again"
                elif code is not None:
                    self.start(name, wait=False)

        signal.signal(signal.SIGALRM, restart_exited)  # which also interrupts an admin's wait for the server
        signal.setitimer(signal.ITIMER_REAL, RESTART_DELAY, RESTART_DELAY)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def daemon(self, name):
        return psutil.Process(self.daemons[name].command.pid)

    def job_processes(self, site):
        return self.daemon(site).children()

    def whole_machine(self, name):
        return [self.daemon(name), *self.daemon(name).children(recursive=True)]

    def lose_files(self, site):
        """Empty the disk of a site whose daemon is down, as a reinstall does."""
        for path in self._disk(site).iterdir():
            remove_tree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def down(self, *names):
        self.kill(*names)
        yield
        self.start(*names, wait=False)

    @contextmanager
    def cut_off(self, *sites):
        for site in sites:
            self.cut(site)
        yield
        for site in sites:
            self.mend(site)

    @contextmanager
    def full_disk(self, name):
        """Shrink the file system to little more than it holds, which saves memory, and fill the rest."""
        self._resize(name, psutil.disk_usage(self._disk(name)).used + 2**24)
        filler = self._disk(name) / "filler"
        with filler.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        yield
        filler.unlink()
        self._resize(name, DISK)

    def _disk(self, name):
        return self.directory / "disks" / name

    def _resize(self, name, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self._disk(name)], check=True)


@contextmanager
def suspended(processes):
    send_signal(processes, signal.SIGSTOP)
    yield
    send_signal(processes, signal.SIGCONT)


def send_signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
