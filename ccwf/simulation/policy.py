"""Trying a job under a real site's rules, as `--policy` does."""

import tempfile
from pathlib import Path

from msgspec import structs

from ..errors import ConfigError
from ..gate.record import SENT, read_entries, recorded_jobs
from ..gate.totals import SentTotals
from ..kit.settings import SiteSettings, read_settings
from ..process.environment import with_environment
from ..sandbox.trial import try_site
from ..storage.local_copies import SITES
from .backend import Backend

EXECUTOR_KEYS = ("sandbox", "launcher", "python", "environment", "read_only")
"""The settings that say how a site starts a job's code, which the backend `processes` follows too."""


def settings_to_try(file: Path) -> SiteSettings:
    """Read a site's settings. The rules that approve admins and code are lifted, since nobody is there to ask."""
    settings = read_settings(file, SiteSettings)
    return structs.replace(settings, policy=structs.replace(settings.policy, submitters="any", code="any"))


def check_executor_keys(file: Path, settings: SiteSettings, backend: Backend) -> tuple[str, ...]:
    """Raise a ConfigError if this machine cannot start a job's code as the site does. Return notes for the author."""
    executor = settings.for_executor(())
    if executor.is_plain:
        return ()
    keys = ", ".join(key for key in EXECUTOR_KEYS if getattr(settings, key))
    if backend.pooled:
        return (f"{file}: {backend.title} does not follow {keys}. Only the backend processes does.",)
    try:
        with tempfile.TemporaryDirectory() as state:
            try_site(executor, Path(state), (), with_environment({}))
    except ConfigError as error:
        raise ConfigError(f"{file}: {error} Or try the other rules alone, with a copy that lacks {keys}.") from None
    return ()


def sent_by(workspace: Path, site: str, job: str) -> SentTotals:
    """Sum up a simulated site's record of what it has sent in the job."""
    folder = workspace / SITES / site / SENT
    return SentTotals.of(read_entries(folder, job) if job in recorded_jobs(folder) else ())
