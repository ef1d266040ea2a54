"""A site's settings, with a guard against their loss: the defaults may be more open than the owner's choices."""

from collections.abc import Callable
from pathlib import Path

from ..errors import ConfigError
from .files import LOCK
from .settings import SETTINGS, SiteSettings, load_settings

REISSUED = "reissued"  # an empty file, which provisioning puts into a site's kit when it renews or replaces it


def settings_reader(folder: Path) -> Callable[[], SiteSettings]:
    """Return a function that reads a starting site's settings afresh, and raises a ConfigError if they are lost.

    The settings count as lost if their file goes while the site runs. They also do if the file is missing from a
    reissued kit on which no daemon has run, since that folder has probably taken the place of the owner's.
    """
    path = folder / SETTINGS
    is_new_folder_of_old_site = (folder / REISSUED).exists() and not (folder / LOCK).exists()
    is_required = is_new_folder_of_old_site

    def read() -> SiteSettings:
        nonlocal is_required
        settings = load_settings(folder, SiteSettings)
        if path.exists():
            is_required = True
        elif is_required:
            problem = "is missing from this renewed or replaced kit" if is_new_folder_of_old_site else "has gone"
            raise ConfigError(
                f"{path} {problem}. Put back the one that the site had, or create an empty one to take the defaults."
            )
        return settings

    return read
