"""What the arrival of chunks shows of a site's link: its rate, and the delay to each peer."""

import math
from collections import deque

SAMPLE_SECONDS = 0.25  # the least time over which a rate is measured
SAMPLES = 64  # that are kept
MIN_SAMPLES = 4  # the first ones are taken while TCP is still speeding up
DELAY_LIFE = 30.0  # seconds after which a delay is measured anew


class LinkRate:
    """The bytes per second that the link has lately delivered at its best, but for the top eighth of the samples.

    An average would be too low: at the start and the end of a transfer the link is not what sets the pace.
    """

    def __init__(self) -> None:
        self.per_second = math.inf
        """It is infinite until it is known."""
        self._samples: deque[float] = deque(maxlen=SAMPLES)
        self._bytes = 0
        self._seconds = 0.0

    def add(self, length: int, seconds: float) -> None:
        """Count a chunk that has arrived, after so many seconds in which chunks were awaited and none came."""
        self._bytes += length
        self._seconds += seconds
        if self._seconds < SAMPLE_SECONDS:
            return
        self._samples.append(self._bytes / self._seconds)
        self._bytes = 0
        self._seconds = 0.0
        if len(self._samples) >= MIN_SAMPLES:
            usual_best = sorted(self._samples, reverse=True)[len(self._samples) // 8]
            self.per_second = max(usual_best, min(self._samples[-1], self._samples[-2]))  # so that it rises quickly


class PeerDelay:
    """The shortest time that a chunk has lately taken from one peer, from its request to its arrival."""

    def __init__(self) -> None:
        self.seconds = math.inf
        self._measured_at = -math.inf

    def add(self, seconds: float, now: float) -> None:
        if seconds <= self.seconds or now > self._measured_at + DELAY_LIFE:
            self.seconds = seconds
            self._measured_at = now
