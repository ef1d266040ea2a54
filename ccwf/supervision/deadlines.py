"""The two clocks of supervision: how long each site has been silent, and how long a request has gone unanswered."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..protocol.messages import FINISHED, Report

Kind = Literal["prepare", "config", "vet", "start", "started", "end"]


@dataclass(slots=True)
class PendingRequest:
    kind: Kind
    site: str
    """The site that it is about."""
    to: str
    timeout: float
    due: float = math.inf
    """Never, while the site is not connected. The request is repeated when it returns, and has its full time again."""


class PendingRequests:
    """The requests that await an answer. Their time runs only while their site is connected."""

    def __init__(self, disconnected: Iterable[str]) -> None:
        self._disconnected = set(disconnected)
        self._open: dict[str, dict[int, PendingRequest]] = {}
        self.due = math.inf  # never later than the first deadline, so that no event has to search for that

    def add(self, task: int, request: PendingRequest, now: float) -> None:
        self._open.setdefault(request.to, {})[task] = request
        if request.to not in self._disconnected:
            self._resume(request, now)

    def pop(self, site: str, task: int) -> PendingRequest | None:
        request = self._open.get(site, {}).pop(task, None)
        if not self._open.get(site):
            self._open.pop(site, None)
        return request

    def forget(self, site: str) -> None:
        self._open.pop(site, None)

    def forget_kinds(self, *kinds: Kind) -> None:
        for site, of_site in list(self._open.items()):
            for task in [task for task, request in of_site.items() if request.kind in kinds]:
                self.pop(site, task)

    def awaits(self, site: str) -> bool:
        return site in self._open

    def clear(self) -> None:
        self._open.clear()

    def __bool__(self) -> bool:
        return bool(self._open)

    def is_connected(self, site: str) -> bool:
        return site not in self._disconnected

    def connect(self, site: str, now: float) -> None:
        if site in self._disconnected:
            self._disconnected.remove(site)
            for request in self._open.get(site, {}).values():
                self._resume(request, now)

    def disconnect(self, site: str) -> None:
        if site not in self._disconnected:
            self._disconnected.add(site)
            for request in self._open.get(site, {}).values():
                request.due = math.inf

    def overdue(self, now: float) -> list[PendingRequest]:
        requests = [request for of_site in self._open.values() for request in of_site.values()]
        self.due = min((request.due for request in requests if request.due > now), default=math.inf)
        return [request for request in requests if request.due <= now]

    def _resume(self, request: PendingRequest, now: float) -> None:
        request.due = now + request.timeout
        self.due = min(self.due, request.due)


class Liveness:
    """The latest report of each site, and when those that are watched were last heard."""

    def __init__(self) -> None:
        self._heard: OrderedDict[str, float] = OrderedDict()  # the longest silent comes first
        self._reports: dict[str, Report] = {}
        self.progressed = 0.0

    def expect(self, site: str, now: float) -> None:
        self._heard[site] = now
        self._heard.move_to_end(site)

    def forget(self, site: str) -> None:
        self._heard.pop(site, None)

    def hear(self, site: str, report: Report, now: float) -> bool:
        """Whether the report is progress."""
        if site in self._heard:
            self.expect(site, now)
        before, self._reports[site] = self._reports.get(site), report
        changed = before is None or before.status != report.status
        if changed:
            self.progressed = now
        return changed

    def longest_silent(self) -> tuple[str, float]:
        return next(iter(self._heard.items()), ("", math.inf))

    def holdouts(self, sites: Iterable[str]) -> dict[str, str]:
        """The sites that the others wait for, with their actions. In a deadlock, that is all who wait."""
        reports = {site: self._reports.get(site) for site in sites}
        actions = {site: report.status.action if report else "no report" for site, report in reports.items()}
        busy = {site: actions[site] for site, report in reports.items() if report is None or report.working}
        return busy or {site: action for site, action in actions.items() if action != FINISHED} or actions
