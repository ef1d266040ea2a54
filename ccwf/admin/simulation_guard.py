"""Whether to believe a server that says that it simulates its sites. No other module of the admin's decides that.

The server runs a simulated job all by itself, and seals its models with its own key. So a dishonest server would
claim to be simulating, in order to pass off a model that no real site has trained. Two rules prevent that:

- Only the order that an admin signed makes a job a simulated one, and never the server's account of it.
- A kit that has known its server with real sites signs no such order, unless its settings allow it.
"""

import os
from contextlib import suppress

from ..errors import ConfigError, NotAuthorized
from ..kit.files import KitDocument, store
from ..kit.settings import SETTINGS, AdminSettings, load_settings
from ..protocol.order import Order
from ..protocol.requests import JobInfo, Overview
from ..trust.credentials import SERVER
from .connection import Connection

KNOWN_AS_REAL = "real-server.json"  # in an admin's kit


def observe(connection: Connection, *shown: Overview | JobInfo | Order) -> None:
    """Note in the kit that the server has had real sites, if anything that it has shown says so."""
    if not all(each.simulated for each in shown):
        with suppress(ConfigError):  # `require_allowed` believes no simulation if the kit cannot be written
            store(connection.kit_directory / KNOWN_AS_REAL, KitDocument())


def require_allowed(connection: Connection, order: Order) -> None:
    """Raise NotAuthorized if the order is for simulated sites, and this kit has reason to expect real ones."""
    kit = connection.kit_directory
    if not order.simulated or load_settings(kit, AdminSettings).allow_simulation:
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


def speaker_for(order: Order, site: str) -> str:
    """The member whose seal or signature counts as that of one of the job's sites: the site, or else the server."""
    return SERVER if order.simulated else site
