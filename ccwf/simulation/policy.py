"""Trying a job under a real site's rules, as `--policy` does."""

from pathlib import Path

from msgspec import structs

from ..gate.record import SENT, read_entries, recorded_jobs
from ..gate.totals import SentTotals
from ..kit.settings import SiteSettings, read_settings
from ..storage.local_copies import SITES


def settings_to_try(file: Path) -> SiteSettings:
    """Read a site's settings. The rules that approve admins and code are lifted, since nobody is there to ask."""
    settings = read_settings(file, SiteSettings)
    return structs.replace(settings, policy=structs.replace(settings.policy, submitters="any", code="any"))


def sent_by(workspace: Path, site: str, job: str) -> SentTotals:
    """Sum up a simulated site's record of what it has sent in the job."""
    folder = workspace / SITES / site / SENT
    return SentTotals.of(read_entries(folder, job) if job in recorded_jobs(folder) else ())
