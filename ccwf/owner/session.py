"""What each of the owner's commands is handed."""

import os
import time
from pathlib import Path

from ..console.output import Output
from ..errors import ConfigError
from ..kit.files import LOCK
from ..kit.kit import expiry_warning, open_kit
from ..kit.settings import SiteSettings, load_settings, state_setting
from ..kit.state import state_folder
from ..site.approval.decisions import Decisions
from .known_jobs import KnownJobs


class OwnerSession:
    """A site's kit, the folder that its daemon writes to, and the place for answers."""

    def __init__(self, kit: Path, output: Output) -> None:
        self.kit = open_kit(kit, "site")
        self.output = output
        self.state = state_folder(self.kit, state_setting(self.kit.directory))
        """The folder that holds all that the site writes."""
        self.jobs = KnownJobs(self.state)
        if warning := expiry_warning(self.kit.identity, time.time()):
            output.note(f"warning: {warning}")

    def settings(self) -> SiteSettings:
        """Read the settings as they are now, since the owner may edit them while the console is open."""
        return load_settings(self.kit.directory, SiteSettings)

    def decisions_to_write(self) -> Decisions:
        """Raises a ConfigError if root would leave files here that the daemon's user could not read."""
        made_by_daemon = self.state / LOCK
        user = (made_by_daemon if made_by_daemon.exists() else self.state).stat().st_uid
        if os.geteuid() == 0 and user != 0:
            raise ConfigError(
                f"{self.state} is another user's. Run the console as that user: sudo -u '#{user}' ccwf owner ..."
            )
        return self.jobs.approvals.decisions
