"""What each of the admin's commands is handed."""

import time
from pathlib import Path

from ...console.output import Output
from ...kit.kit import expiry_warning, open_kit
from ..api import Admin
from ..connection import Connection

PATIENCE = 5.0  # seconds for which the server may be out of reach before a command fails


class AdminSession:
    """An admin's kit, the connection that is made with it, and the place for answers.

    The server is dialled when a command first needs it, so `help` and the faults of a job folder do without one.
    """

    def __init__(self, kit: Path, output: Output, plain_progress: bool = False) -> None:
        self.kit = open_kit(kit, "admin")
        self.output = output
        self.plain_progress = plain_progress
        """Whether a job's progress is shown as lines even on a terminal."""
        self._connection: Connection | None = None
        if warning := expiry_warning(self.kit.identity, time.time()):
            output.note(f"warning: {warning}")

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            self._connection = Connection(self.kit, PATIENCE)
        return self._connection

    @property
    def admin(self) -> Admin:
        return Admin(self.connection)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
