"""Made-up events, and the result that they lead to."""

from ccwf.protocol.events import JobFinished, JobStarted, RoundFinished, WorkflowStarted
from ccwf.report import recorder as record
from ccwf.report.result import JobResult
from ccwf.report.result_file import write_result
from ccwf.workflow.records import Round, Score

STARTED = JobStarted("j1", "digits", ("a", "b"), "beef", {"lr": 0.5}, 7)
SWARM = WorkflowStarted("swarm", "swarm", 0, 20)
CROSS = WorkflowStarted("cross", "cross_site_eval", 0, 1)
COMPLETED = JobFinished(None, {})


def scored(number, accuracy, *, best=False, seconds=0.5, **more):
    scores = {"a": Score(10, {"accuracy": accuracy})}
    return RoundFinished("swarm", number, seconds, Round(scores=scores, best="accuracy" if best else None, **more))


def document_of(*events):
    return record.document_of(events)


def result_of(directory, *events):
    write_result(document_of(STARTED, *events), directory)
    return JobResult.load(directory)
