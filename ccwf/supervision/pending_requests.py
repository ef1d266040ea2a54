"""The tasks that the server has sent and that nobody has answered yet, with their deadlines."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

RequestKind: TypeAlias = Literal["prepare", "config", "vet", "start", "started", "end"]
"""`config`, `start` and `end` are the sites' tasks. The others call a hook in the server's own job process:
`prepare` calls `prepare_config`, `vet` calls `process_config_reply`, and `started` calls `client_started`."""
_TIMEOUTS = {"config": "configure_task_timeout", "start": "start_task_timeout", "end": "end_workflow_timeout"}


@dataclass(slots=True)
class PendingRequest:
    """A task that awaits its answer."""

    kind: RequestKind
    about: str
    """The site that the task concerns. It differs from `to` when the task is a hook."""
    to: str
    timeout: float
    due: float = math.inf
    """Infinite while `to` is not connected. When it returns, it gets the task again, and the whole timeout."""

    def why_awaited(self) -> str:
        return f"no answer to the {self.kind} task yet" if self.kind in _TIMEOUTS else "running the workflow's hooks"

    def why_overdue(self) -> str:
        missed = "was not configured" if self.kind == "config" else f"did not acknowledge the {self.kind}"
        return f"it {missed} within {_TIMEOUTS[self.kind]} ({self.timeout:g} s)"


class PendingRequests:
    """The tasks that await an answer, by addressee. A task's time runs only while its addressee is connected."""

    def __init__(self, disconnected: Iterable[str]) -> None:
        self._disconnected = set(disconnected)
        self._open: dict[str, dict[int, PendingRequest]] = {}
        self.deadline = math.inf
        """No later than the first task is due. It may be earlier, which spares each answer a search of all tasks."""

    def __bool__(self) -> bool:
        return bool(self._open)

    def __iter__(self) -> Iterator[PendingRequest]:
        return (request for of_site in self._open.values() for request in of_site.values())

    def add(self, task: int, request: PendingRequest, now: float) -> None:
        self._open.setdefault(request.to, {})[task] = request
        if self.is_connected(request.to):
            self._start_clock(request, now)

    def pop(self, site: str, task: int) -> PendingRequest | None:
        request = self._open.get(site, {}).pop(task, None)
        if not self._open.get(site):
            self.forget(site)
        return request

    def forget(self, site: str) -> None:
        self._open.pop(site, None)

    def forget_kinds(self, *kinds: RequestKind) -> None:
        for site, of_site in list(self._open.items()):
            for task, request in list(of_site.items()):
                if request.kind in kinds:
                    self.pop(site, task)

    def clear(self) -> None:
        self._open.clear()

    def awaits(self, site: str) -> bool:
        return site in self._open

    def is_connected(self, site: str) -> bool:
        return site not in self._disconnected

    def connect(self, site: str, now: float) -> None:
        if site in self._disconnected:
            self._disconnected.remove(site)
            for request in self._open.get(site, {}).values():
                self._start_clock(request, now)

    def disconnect(self, site: str) -> None:
        self._disconnected.add(site)
        for request in self._open.get(site, {}).values():
            request.due = math.inf

    def overdue(self, now: float) -> list[PendingRequest]:
        """The tasks whose time is up. It also moves `deadline` on to the first of the others."""
        self.deadline = min((request.due for request in self if request.due > now), default=math.inf)
        return [request for request in self if request.due <= now]

    def _start_clock(self, request: PendingRequest, now: float) -> None:
        request.due = now + request.timeout
        self.deadline = min(self.deadline, request.due)
