"""Keeping up with one job's events, and deciding when its report is worth making again."""

import math
import secrets
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import Any

from msgspec import structs

from ..errors import Error
from ..protocol import events
from ..protocol.pieces import EventReader
from ..report.html.sections import sections
from ..report.paths import FILE_NAME
from ..report.recorded_result import RecordedResult, read_document
from ..report.recorder import Recorder
from .source import JobSnapshot, PageSource

LATEST = 5  # rounds, and notices, that are listed as they come
GROWTH = 1.01  # the factor by which the rounds or the logged values must have grown for a new report
REST = 10  # times as long as a running job's report took to make, before it is made again
_TIMED = 20  # latest rounds, by which the time left is judged


class FollowedJob:
    """A job's events so far, and its report.

    An update reads only the new events, and keeps the latest of them at hand. A report takes time in proportion to the
    whole history, so it is made again only once that has grown by a share. Its cost per round is then constant.
    """

    def __init__(self, source: PageSource, state: JobSnapshot) -> None:
        self._source = source
        self.state = state
        self.activity: Sequence[events.SiteActive] = ()
        self.workflow: events.WorkflowStarted | None = None
        self.rounds: dict[int, events.RoundFinished] = {}
        """The latest of that workflow, by number."""
        self.notices: deque[events.Notice] = deque(maxlen=LATEST)
        self.report = ""
        """As HTML, without its title."""
        self.version = ""
        """Differs for each report."""
        self._reader = EventReader()
        self._recorder = Recorder()
        self._recorder.add(state.started)
        self._after = 0
        self._counts = {events.RoundFinished: 0, events.Logged: 0}
        self._reported = dict(self._counts)  # how many of each the report has
        self._has_news = True  # other than rounds and logged values
        self._rests_until = -math.inf

    def update(self, state: JobSnapshot) -> None:
        """Read the new events. `state` must have the `history` that this began with."""
        self._has_news |= state.info.status != self.state.info.status
        self.state = state
        whole = False
        while not whole:
            page = self._source.events(state.info.job_id, self._after)
            for event in list(self._reader.read(page.rows)):
                self._add(event)
            self._after = page.next
            self.activity = page.activity
            whole = page.whole
        if self._is_report_due():
            self._make_report()

    @property
    def unreported_rounds(self) -> int:
        return self._counts[events.RoundFinished] - self._reported[events.RoundFinished]

    @property
    def rounds_done(self) -> int:
        return max(self.rounds) - self.workflow.start_round + 1 if self.workflow and self.rounds else 0

    def seconds_left(self) -> float | None:
        """Of the workflow, if its length is known. The median round counts, since the first also loads the data."""
        if self.workflow is None or not 0 < self.rounds_done < self.workflow.num_rounds:
            return None
        return median(event.seconds for event in self.rounds.values()) * (self.workflow.num_rounds - self.rounds_done)

    def _add(self, event: events.Event) -> None:
        match event:
            case events.JobStarted():
                return  # the one from the signed order stands
            case events.WorkflowStarted():
                if self.workflow is None or self.workflow.name != event.name:
                    self.rounds = {}
                self.workflow = event
            case events.RoundFinished():
                self.rounds[event.round] = event
                if len(self.rounds) > _TIMED:
                    del self.rounds[min(self.rounds)]
            case events.Notice() if event.kind != events.HAS_BUDGET:
                self.notices.append(event)
        self._recorder.add(event)
        if isinstance(event, events.RoundFinished | events.Logged):
            self._counts[type(event)] += 1
        else:
            self._has_news = True

    def _is_report_due(self) -> bool:
        if self.state.info.status.finished:
            return self._has_news or self._counts != self._reported
        has_grown = any(count > GROWTH * self._reported[kind] for kind, count in self._counts.items())
        return (self._has_news or has_grown) and time.monotonic() >= self._rests_until

    def _make_report(self) -> None:
        began = time.thread_time()
        result = RecordedResult._from_document(self._document(), self.state.result_folder)
        _, outcome, *rest = sections(result)
        self.report = "\n".join(filter(None, [outcome if self.state.info.status.finished else "", *rest]))
        self.version = secrets.token_hex(8)
        self._reported = dict(self._counts)
        self._has_news = False
        self._rests_until = time.monotonic() + REST * (time.thread_time() - began)

    def _document(self) -> dict[str, Any]:
        """The result. A simulation's own file is preferred, since only that leads to a study's tables."""
        info = self.state.info
        if folder := self.state.result_folder:
            with suppress(Error):
                written = read_document(folder / FILE_NAME)
                resumes = sum(event["kind"] == "resumed" for event in written["events"])
                if (written["job_id"], written["status"], resumes) == (info.job_id, info.status, info.attempt):
                    return written
        document = self._recorder.document() | {"status": str(info.status)}
        if info.error and not document["error"]:  # a simulation that was killed has stored no end
            document["error"] = structs.asdict(info.error)
        return document
