"""The exit code with which an error ends a command."""

from ..errors import ConfigError, Error, is_disk_full


def exit_code(error: Error) -> int:
    """2 says that trying again is of no use, so a service manager gives up. A full disk may have room later."""
    return 2 if isinstance(error, ConfigError) and not is_disk_full(error) else 1
