"""The soak's faults. Each is a method of `Faults`, which returns once the fault is over.

A strict job has to fail when a site's job process is killed or frozen for good, when its daemon restarts without end,
or when its disk is full or emptied. So those faults are for tolerant jobs, and strike one site of each, the weak one:
with two sites out, `min_clients` would not be met.
"""

import signal
import time

from .jobs import INTERVAL, PATIENCE, LostRun
from .machines import SERVER, send_signal, suspended

FOR_ANY_JOB = (
    "site_killed",
    "server_killed",
    "all_killed",
    "site_killed_twice",
    "link_cut",
    "daemon_paused",
    "job_process_paused",
    "site_cut_off_for_long",
    "site_down_for_long",
    "site_paused_for_long",
    "server_paused_for_long",
    "server_uplink_cut_for_long",
    "server_disk_full",
    "stopped_and_resumed",
)
FOR_TOLERANT_JOBS = ("restart_loop", "job_process_killed", "job_process_frozen", "site_disk_full", "site_files_lost")


class Faults:
    def __init__(self, machines, job, rng):
        self._machines = machines
        self._job = job
        self._rng = rng
        self._weak = rng.choice(machines.sites)

    def possible(self):
        """The names of the faults that can strike the job now."""
        is_tolerant = self._job.variant.kind == "tolerant"
        takes_part = (self._weak, self._job.committed() - 1) in self._job.trained()
        return FOR_ANY_JOB + FOR_TOLERANT_JOBS if is_tolerant and takes_part else FOR_ANY_JOB

    def site_killed(self):
        with self._machines.down(self._any_site()):
            self._wait_briefly()

    def server_killed(self):
        with self._machines.down(SERVER):
            self._wait_briefly()

    def all_killed(self):
        with self._machines.down(*self._machines.names):
            self._wait_briefly()

    def site_killed_twice(self):
        site = self._any_site()
        for _ in range(2):
            self._kill_when_training(site)

    def link_cut(self):
        with self._machines.cut_off(self._any_site()):
            self._wait_briefly()

    def daemon_paused(self):
        with suspended([self._machines.daemon(self._rng.choice(self._machines.names))]):
            self._wait_briefly()

    def job_process_paused(self):
        with suspended(self._machines.job_processes(self._any_site())):
            self._wait_briefly()

    def site_cut_off_for_long(self):
        with self._machines.cut_off(site := self._any_site()):
            self._outlast(site)

    def site_down_for_long(self):
        with self._machines.down(site := self._any_site()):
            self._outlast(site)

    def site_paused_for_long(self):
        with suspended(self._machines.whole_machine(site := self._any_site())):
            self._outlast(site)

    def server_paused_for_long(self):
        with suspended(self._machines.whole_machine(SERVER)):
            time.sleep(self._rng.uniform(1.1, 2) * INTERVAL)

    def server_uplink_cut_for_long(self):
        with self._machines.cut_off(*self._machines.sites):
            self._outlast(*self._machines.sites)

    def server_disk_full(self):
        with self._machines.full_disk(SERVER):
            time.sleep(self._rng.uniform(1, 5))

    def stopped_and_resumed(self):
        self._job.stop()
        self._job.resume()

    def restart_loop(self):
        """The site's daemon dies in every training step, until the job has gone on without it."""
        before = self._job.committed()
        due = time.monotonic() + 2 * PATIENCE
        while self._job.committed() < min(before + 3, self._job.rounds):
            if time.monotonic() > due:
                raise LostRun(f"it does not go on without {self._weak}, which restarts again and again")
            self._kill_when_training(self._weak, or_at=before + 3)

    def job_process_killed(self):
        send_signal(self._machines.job_processes(self._weak), signal.SIGKILL)

    def job_process_frozen(self):
        with suspended(self._machines.job_processes(self._weak)):
            self._outlast(self._weak)

    def site_disk_full(self):
        with self._machines.full_disk(self._weak):
            self._outlast(self._weak)

    def site_files_lost(self):
        with self._machines.down(self._weak):
            self._machines.lose_files(self._weak)

    def _any_site(self):
        return self._rng.choice(self._machines.sites)

    def _wait_briefly(self):
        time.sleep(self._rng.uniform(0.2, INTERVAL / 4))

    def _outlast(self, *sites):
        """Wait until the job has gone on without the sites, or has said for a while that it waits for them."""
        before = self._job.committed()

        def has_gone_on_or_waits(meta):
            waits = meta["status"] == "SUBMITTED" and set(meta["waiting_for"]) & set(sites)
            return waits or self._job.committed(meta) >= before + 3  # two commits may have been on their way

        if self._job.until(has_gone_on_or_waits, "progress, or a reason for waiting,")["waiting_for"]:
            time.sleep(self._rng.uniform(0, INTERVAL))

    def _kill_when_training(self, site, or_at=None):
        """Restart the site's daemon once it begins a training step, unless the job is `or_at` that round first."""

        def steps():
            return sum(times for (trainer, _), times in self._job.trained().items() if trainer == site)

        before = steps()
        last = self._job.rounds if or_at is None else or_at
        self._job.until(lambda meta: steps() > before or self._job.committed(meta) >= last, f"a step at {site}")
        if steps() > before:
            with self._machines.down(site):
                pass
