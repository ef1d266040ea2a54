"""Keeping a job's warnings few enough to read and to store."""

from collections import Counter

from msgspec import structs

from ..protocol.events import MAX_WARNING, Warned

MAX_SITES = 20  # sites that are named for one message
MAX_WARNINGS = 500  # about sites, and as many about no site, so that many sites cannot push those out


class WarningFilter:
    """A filter that lets each warning through once per site, up to limits. It says when it reaches one."""

    def __init__(self) -> None:
        self._sites: dict[tuple[str, str], set[str | None]] = {}  # by workflow and message
        self._admitted: Counter[bool] = Counter()  # by whether they are about a site

    def admit(self, warning: Warned) -> list[Warned]:
        """What to store for `warning`, if anything."""
        message = warning.message[:MAX_WARNING]
        about_site = warning.site is not None
        if self._admitted[about_site] > MAX_WARNINGS:
            return []
        sites = self._sites.setdefault((warning.workflow, message), set())
        if warning.site in sites or len(sites) > MAX_SITES:
            return []
        sites.add(warning.site)
        self._admitted[about_site] += 1
        if self._admitted[about_site] > MAX_WARNINGS:
            return [structs.replace(warning, site=None, message="there were more warnings than are listed")]
        if len(sites) > MAX_SITES:
            return [structs.replace(warning, site=None, message=f"this holds for more sites than are named: {message}")]
        return [structs.replace(warning, message=message)]
