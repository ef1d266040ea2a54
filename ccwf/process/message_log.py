"""What a job's log says of the messages between a daemon and its job process."""

import logging

from ..logs.job_log import JobLog
from ..protocol.events import Notice
from ..protocol.messages import Activity, Commit, Configure, Down, End, FromJobProcess, LogLine, Start


class MessageLog:
    """The writer of those entries. It follows the job's workflow and round, and adds them to each entry as fields.

    What the process prints gets neither: it comes through another pipe, so its place among the messages is unknown.
    """

    def __init__(self, job_log: JobLog) -> None:
        self._job_log = job_log
        self._position: dict[str, object] = {}
        self._activity: Activity | None = None

    def sent(self, message: Down) -> None:
        if isinstance(message, Configure):
            self._position = {"workflow": message.plan.name}
        if isinstance(message, Configure | Start | End):
            self._position.pop("round", None)
            self._write(logging.INFO, "task received", task=getattr(message, "name", "end_workflow"))

    def received(self, message: FromJobProcess) -> None:
        match message:
            case LogLine(level, event, fields):
                self._job_log.write(level, event, self._position | fields)
            case Activity(action=action, round=round) if message != self._activity:
                self._activity = message
                self._position["round"] = round
                self._write(logging.INFO if action in ("training", "evaluating") else logging.DEBUG, action)
            case Commit(round=round, second=second):
                self._write(logging.INFO, "committed", round=round, copy_at=second)
            case Notice(kind=kind, detail=detail):
                self._write(logging.WARNING, kind, detail=detail)

    def _write(self, level: int, event: str, **fields: object) -> None:
        self._job_log.write(level, event, self._position | fields)
