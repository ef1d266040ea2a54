"""What each of the owner's commands is handed."""

import time
from pathlib import Path

from ..console.output import Output
from ..kit.kit import expiry_warning, open_kit
from ..kit.settings import SiteSettings, load_settings, state_setting
from ..kit.state import state_folder


class OwnerSession:
    """A site's kit, the folder that its daemon writes to, and the place for answers."""

    def __init__(self, kit: Path, output: Output) -> None:
        self.kit = open_kit(kit, "site")
        self.output = output
        self.state = state_folder(self.kit, state_setting(self.kit.directory))
        """The folder that holds all that the site writes."""
        if warning := expiry_warning(self.kit.identity, time.time()):
            output.note(f"warning: {warning}")

    def settings(self) -> SiteSettings:
        """Read the settings as they are now, since the owner may edit them while the console is open."""
        return load_settings(self.kit.directory, SiteSettings)
