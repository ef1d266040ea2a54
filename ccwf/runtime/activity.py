"""What a job process is doing, for its daemon's reports and for the record of where a round's time went."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from ..protocol.messages import FINISHED, Activity

DELAY = 0.05  # seconds before a wait or a transfer is reported: a shorter one is not worth a report
BYTES_DELAY = 0.5  # seconds before a report that says only that bytes have moved
QUIET = 2.0  # seconds without a change, after which a site in a shared round is reported as only waiting
SLOW_DISK = 2.0  # seconds, after which a site that waits is reported as working if it is still writing a file
Kind = Literal["code", "transfer", "wait"]


def crowd_delay(sites: int, progress_timeout: float) -> float:
    """The least delay of a report, for sites that share one process.

    It grows with their number, as the length of a round does. With a fixed delay, the reports of a round would grow
    with the square of that number.
    """
    return max(min(sites / 500, progress_timeout / 4), 2.0)


class ActivityTracker:
    """The record of what a job process is doing in one view: running code, transferring or waiting.

    It reports changes to the daemon as `Activity`, which is the server's evidence of progress, and adds up the time
    spent on each kind. With a `delay`, every report but that of `finish` is held back for so many seconds.
    """

    def __init__(self, view: int, emit: Callable[[Activity], None], delay: float = 0) -> None:
        self._view = view
        self._emit = emit
        self._delay = delay
        self._loop = asyncio.get_running_loop()
        # The actions under way. A site may train, fetch and wait all at once: then the first of these kinds counts.
        self._doing: dict[Kind, list[str]] = {"code": [], "transfer": [], "wait": []}
        self._spent = dict.fromkeys(self._doing, 0.0)
        self._accounted_until = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._quiet: asyncio.TimerHandle | None = None
        self._is_sharing = False
        self._computations = 0
        self._slow_writes: list[str] = []
        self._finished = False
        self._stopped = False
        self.round: Callable[[], int | None] = lambda: None
        """Gives the round to name in a report. The role sets it once the view's session exists."""
        self.silent_peers: Callable[[], list[str]] = list
        """Gives the peers that do not answer. The role sets it."""

    @contextmanager
    def doing(self, kind: Kind, action: str) -> Iterator[None]:
        """Count the `with` block as `kind`, and show it in reports as `action`."""
        self._account()
        self._doing[kind].append(action)
        if kind == "code" and not self._delay:
            self._publish()  # at once, since the code may crash or block this process before a timer could fire
        else:
            self.touch()
        try:
            yield
        finally:
            self._account()
            self._doing[kind].remove(action)
            self.touch()

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Within the block, report a transfer that has stopped as a wait, unless this site is `computing`.

        All sites of a shared round transfer at once. If one of them hangs, it is thus the only one left at work.
        """
        self._is_sharing = True
        try:
            yield
        finally:
            self._is_sharing = False

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Mark the block as this site's own work within a transfer."""
        self._computations += 1
        self.touch(BYTES_DELAY)
        try:
            yield
        finally:
            self._computations -= 1
            self.touch(BYTES_DELAY)

    @contextmanager
    def writing(self, action: str) -> Iterator[None]:
        """Mark the block as a write beside the site's other work. It is reported only if it takes long.

        All sites come to wait for a checkpoint whose disk hangs, so nothing else would show whose disk that is.
        """

        def report() -> None:
            self._slow_writes.append(action)
            self.touch()

        timer = self._loop.call_later(SLOW_DISK, report)
        try:
            yield
        finally:
            timer.cancel()
            if action in self._slow_writes:
                self._slow_writes.remove(action)
                self.touch()

    def take_seconds(self) -> dict[str, float]:
        """The time spent on transfers and waits since this was last called."""
        self._account()
        spent = self._spent
        self._spent = dict.fromkeys(self._doing, 0.0)
        return {"transfer": spent["transfer"], "wait": spent["wait"]}

    def _account(self) -> None:
        """Add the time since the last call to the kind of action that counts now."""
        now = self._loop.time()
        elapsed = now - self._accounted_until
        self._accounted_until = now
        for kind, actions in self._doing.items():
            if actions:
                self._spent[kind] += elapsed
                return
        if self._finished:  # the site then only waits for the server's next message
            self._spent["wait"] += elapsed

    def touch(self, delay: float = DELAY) -> None:
        """Report progress within `delay` seconds."""
        due = self._loop.time() + max(delay, self._delay)
        if not self._stopped and (self._timer is None or due < self._timer.when()):
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_at(due, self._publish)

    def finish(self) -> None:
        """Report at once that the workflow's half has returned."""
        self._account()
        self._finished = True
        self._publish()

    def stop(self) -> None:
        """Send no more reports."""
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def _publish(self) -> None:
        if self._quiet is not None:
            self._quiet.cancel()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        current = ((kind, actions[0]) for kind, actions in self._doing.items() if actions)
        kind, action = next(current, ("code", "running the workflow"))
        if not self._stopped:
            finished = self._finished and not self._doing["code"]
            working = kind != "wait" and not finished
            if self._slow_writes and not working:
                self._emit(Activity(self._view, self._slow_writes[0], self.round(), working=True))
            else:
                self._emit(Activity(self._view, FINISHED if finished else action, self.round(), working))
            if kind == "transfer" and self._is_sharing:
                self._quiet = self._loop.call_later(QUIET, self._publish_wait)

    def _publish_wait(self) -> None:
        is_at_work = self._computations or self._slow_writes
        if self._is_sharing and self._timer is None and not is_at_work and not self._stopped:
            action = next(iter(self._doing["wait"]), "waiting for parts of the model")
            self._emit(Activity(self._view, action, self.round(), working=False, silent=self.silent_peers()))
