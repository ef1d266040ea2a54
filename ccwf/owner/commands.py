"""The commands of `ccwf owner`. `ccwf.console` runs them."""

from ..console.commands import with_help_and_bye
from .checks import check
from .show_sent import show_sent

COMMANDS = with_help_and_bye(
    show_sent,
    check,
    hint="For JOB, the beginning of a job's id will do.",
)
