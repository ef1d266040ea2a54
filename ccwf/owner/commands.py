"""The commands of `ccwf owner`. `ccwf.console` runs them."""

from ..console.commands import with_help_and_bye
from .checks import check

COMMANDS = with_help_and_bye(
    check,
    hint="For JOB, the beginning of a job's id will do.",
)
