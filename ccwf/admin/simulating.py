"""Whether to believe a server that says that it simulates its sites, and so would run a job all by itself."""

import os
from contextlib import suppress

from ..errors import ConfigError, NotAuthorized
from ..kit.files import KitDocument, store
from ..kit.settings import SETTINGS, AdminSettings, load_settings
from .connection import Connection

KNOWN_AS_REAL = "real-server.json"  # in an admin's kit


def remember_real(link: Connection) -> None:
    with suppress(ConfigError):  # a kit that cannot be written believes no simulation
        store(link.kit_directory / KNOWN_AS_REAL, KitDocument())


def require_simulation_allowed(link: Connection) -> None:
    kit = link.kit_directory
    if load_settings(kit, AdminSettings).allow_simulation:
        return
    if (kit / KNOWN_AS_REAL).exists():
        doubt = "this kit has known the server with real sites"
    elif not os.access(kit, os.W_OK):
        doubt = "this kit is read-only, so it cannot recall whether the server has had real sites"
    else:
        return
    raise NotAuthorized(
        f"the job's sites are simulated by the server, and {doubt}. No real site would train the model. "
        f"If that is what you want, write 'allow_simulation: true' in {kit / SETTINGS}."
    )
