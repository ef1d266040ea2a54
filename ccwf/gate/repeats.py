"""Keeping a site's record small, when its daemon says the same thing again and again."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from msgspec import structs

from .record import FORMAT, CannotRecord, SentEntry, SentRecord

PERIOD = 600.0  # seconds
MAX_REMEMBERED = 4096  # different things within a period, which ends early if there are more
REPEATS = "repeats of the entries above"


class RepeatCounter:
    """A writer of entries that writes each thing once in a period, before it leaves, and then only counts it.

    So heartbeats, or a flood of one request, add two lines in ten minutes. A crash loses the counts alone.
    """

    def __init__(self, record: SentRecord, clock: Callable[[], float] = time.monotonic) -> None:
        self._record = record
        self._clock = clock
        self._period_ends = clock() + PERIOD
        self._written: set[Hashable] = set()
        self._counted: dict[tuple[str, str, str], SentEntry] = {}  # the repeats' sums, by job, receiver and kind

    def add(self, job: str, entry: SentEntry, content: Hashable) -> None:
        """Write the entry, or count it if one with an equal `content` has been written. Raises CannotRecord."""
        if self._clock() >= self._period_ends or len(self._written) >= MAX_REMEMBERED:
            self.flush()
        key = (job, entry.to, entry.kind)
        if (key, content) in self._written:
            sums = self._counted.get(key) or SentEntry(
                format=FORMAT, time=0, to=entry.to, kind=entry.kind, bytes=0, count=0, about=REPEATS
            )
            # The time is that of the last repeat, since an idle daemon may write the sums days later.
            self._counted[key] = structs.replace(
                sums, time=entry.time, bytes=sums.bytes + entry.bytes, count=sums.count + entry.count
            )
        else:
            self._record.add(job, entry)
            self._written.add((key, content))

    def flush(self) -> None:
        """Write the counts, and begin a new period. Those that cannot be written now are kept for the next time."""
        self._period_ends = self._clock() + PERIOD
        self._written.clear()
        with suppress(CannotRecord):
            for key, sums in list(self._counted.items()):
                job, _, _ = key
                self._record.add(job, sums)
                del self._counted[key]
