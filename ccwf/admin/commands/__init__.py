"""The commands of `ccwf admin`. `ccwf.console` runs them."""

from ...console.commands import with_help_and_bye
from . import job_commands, log_commands, site_commands

COMMANDS = with_help_and_bye(
    job_commands.submit_job,
    job_commands.list_jobs,
    job_commands.get_job_meta,
    job_commands.watch_job,
    job_commands.stop_job,
    job_commands.abort_job,
    job_commands.resume_job,
    job_commands.clone_job,
    job_commands.delete_job,
    job_commands.download_job,
    log_commands.get_job_log,
    log_commands.show_errors,
    site_commands.check_status,
    site_commands.check_links,
    site_commands.sys_info,
    log_commands.show_audit,
    site_commands.disable_client,
    site_commands.enable_client,
    site_commands.shutdown,
    hint="For JOB, the beginning of a job's id will do.",
)
