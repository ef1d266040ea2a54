"""The exit code with which an error ends a command."""

from ..errors import ConfigError, Error


def exit_code(error: Error) -> int:
    return 2 if isinstance(error, ConfigError) else 1
