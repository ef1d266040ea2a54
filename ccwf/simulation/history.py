"""Reading a workspace's job store, in order to write its run's result."""

from contextlib import closing
from pathlib import Path

from ..job.files.folder import Selection
from ..job.files.left_out import with_notes
from ..job_store.store import STORE, Store
from ..report.html.page import leave_report
from ..report.recorder import enter_results
from ..report.result_file import write_result
from ..report.workspace_models import results_in
from ..report.workspace_result import story_of
from ..trust.credentials import SERVER
from ..workflow.executor import Executor


def write_history(workspace: Path, job: str, selection: Selection, exporter: Executor | None) -> None:
    """Write result.json and the report from the job's stored events."""
    document = story_of(workspace, job)
    with closing(Store(workspace / SERVER / STORE)) as store:
        for stored in store.find(job):  # there is none if the run failed before its job was submitted
            enter_results(document, results_in(workspace, stored, exporter=exporter))
    if error := document["error"]:  # add hints about files that the bundle left out, which the job cannot know of
        error["message"] = with_notes(error["message"], selection)
    write_result(document, workspace)
    leave_report(document, workspace)
