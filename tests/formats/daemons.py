"""The daemons of a sample's kits, on a free port of loopback."""

import subprocess
from contextlib import ExitStack, contextmanager

import ccwf
from tests.deployment.cluster import Daemon, free_port
from tests.end_to_end.harness import PATIENCE, started

SITES = ["north", "south"]
ADMIN = "ops@example.org"


@contextmanager
def running(kits, **options):
    """Yields the admin. Then the daemons are stopped cleanly, and their settings are put back."""
    address, daemons = f"127.0.0.1:{free_port()}", []
    with ExitStack() as stack:
        for name in ("hub", *SITES, ADMIN):
            path = kits / name / "settings.yaml"
            path.touch()
            stack.callback(path.write_text, settings := path.read_text())
            path.write_text(f"{settings}{'bind' if name == 'hub' else 'server'}: {address}\n")
        for name in ("hub", *SITES):
            command = started("server" if name == "hub" else "site", kits / name, stdout=subprocess.DEVNULL, **options)
            daemons.append(Daemon(stack.enter_context(command)))
        for daemon in daemons:
            daemon.says("is connected")
        with ccwf.connect(kits / ADMIN, timeout=PATIENCE) as admin:
            yield admin
        for daemon in daemons:
            daemon.command.terminate()
            assert daemon.command.wait(PATIENCE) == 0
