"""What a job process is doing, for its daemon's reports and for the record of where a round's time went."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from ..protocol.messages import FINISHED, Activity

DELAY = 0.05  # waits and transfers that are shorter are not worth a report
BYTES_DELAY = 0.5  # for mere progress
Kind = Literal["code", "transfer", "wait"]


def crowd_delay(sites: int, progress_timeout: float) -> float:
    """For sites that share a process. A round lasts longer with each, so a fixed delay would make reports quadratic."""
    return max(min(sites / 500, progress_timeout / 4), 2.0)


class ActivityTracker:
    """With a `delay`, nothing but the end is reported sooner."""

    def __init__(self, view: int, emit: Callable[[Activity], None], delay: float = 0) -> None:
        self._view, self._emit, self._delay = view, emit, delay
        self._loop = asyncio.get_running_loop()
        self._doing: dict[Kind, list[str]] = {"code": [], "transfer": [], "wait": []}  # the first that has any counts
        self._spent, self._since = dict.fromkeys(self._doing, 0.0), self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._finished = self._stopped = False
        self.round: Callable[[], int | None] = lambda: None

    @contextmanager
    def doing(self, kind: Kind, action: str) -> Iterator[None]:
        self._account()
        self._doing[kind].append(action)
        if kind == "code" and not self._delay:
            self._publish()  # now, since that code may hold the GIL, or crash
        else:
            self.touch()
        try:
            yield
        finally:
            self._account()
            self._doing[kind].remove(action)
            self.touch()

    def take_seconds(self) -> dict[str, float]:
        """The time spent on transfers and waits since this was last called."""
        self._account()
        spent, self._spent = self._spent, dict.fromkeys(self._doing, 0.0)
        return {"transfer": spent["transfer"], "wait": spent["wait"]}

    def _account(self) -> None:
        """A site may wait, fetch and train all at once. Each moment counts for the first of its kinds alone."""
        since, self._since = self._since, self._loop.time()
        for kind, actions in self._doing.items():
            if actions:
                self._spent[kind] += self._since - since
                return
        if self._finished:  # so it only waits for the server's next message
            self._spent["wait"] += self._since - since

    def touch(self, delay: float = DELAY) -> None:
        """Note progress, within `delay`."""
        due = self._loop.time() + max(delay, self._delay)
        if not self._stopped and (self._timer is None or due < self._timer.when()):
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_at(due, self._publish)

    def finish(self) -> None:
        self._account()
        self._finished = True
        self._publish()

    def stop(self) -> None:
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def _publish(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        current = ((kind, actions[0]) for kind, actions in self._doing.items() if actions)
        kind, action = next(current, ("code", "running the workflow"))
        if not self._stopped:
            finished = self._finished and not self._doing["code"]
            self._emit(
                Activity(self._view, FINISHED if finished else action, self.round(), kind != "wait" and not finished)
            )
