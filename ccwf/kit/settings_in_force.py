"""A daemon's settings, with a guard against their loss: the defaults may be more open than the owner's choices."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from ..errors import ConfigError
from .files import reading, write
from .settings import SETTINGS, Policy, ServerSettings, SiteSettings, load_settings, read_settings
from .templates import is_provisioned_settings

LAST_USED = "settings.last.yaml"
S = TypeVar("S", SiteSettings, ServerSettings)


def settings_in_force(folder: Path, kind: type[S]) -> S:
    """As `load_settings`, and keeps a copy. Raises a ConfigError if a file that restricted anything is gone."""
    path = folder / SETTINGS
    last = folder / LAST_USED
    settings = load_settings(folder, kind)
    missing = not os.path.lexists(path)
    stale = isinstance(settings, SiteSettings) and settings.policy == Policy() and is_provisioned_settings(path)
    if (missing or stale) and last.exists() and _restricts(read_settings(last, kind)):
        problem = "is missing" if missing else "is the file that came with the kit"
        raise ConfigError(
            f"{path} {problem}, and the settings that were last used here are stricter. "
            f"Copy {LAST_USED} to {SETTINGS}, or delete {LAST_USED} if the defaults are what you want."
        )
    if not missing:
        with suppress(ConfigError), reading(path, ""):  # a full disk must not turn every request away
            write(last, path.read_bytes())
    return settings


def _restricts(settings: SiteSettings | ServerSettings) -> bool:
    if isinstance(settings, ServerSettings):
        return settings != ServerSettings()
    policy = structs.replace(settings.policy, unsealed=False, server_aggregation=False, share_logs=False)
    return policy not in (Policy(), Policy(download="any"))
