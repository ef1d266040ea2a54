"""The commands of `ccwf owner`. `ccwf.console` runs them."""

from ..console.commands import with_help_and_bye
from .checks import check
from .deciding import abort_job, approve_job, drain, reject_job, undrain
from .job_summary import list_jobs
from .review import show_job
from .show_budget import show_budget
from .show_sent import show_sent

COMMANDS = with_help_and_bye(
    list_jobs,
    show_job,
    approve_job,
    reject_job,
    abort_job,
    drain,
    undrain,
    show_sent,
    show_budget,
    check,
    hint="For JOB, the beginning of a job's id will do.",
)
