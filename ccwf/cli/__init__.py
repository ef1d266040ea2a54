"""The `ccwf` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import gc
import io
import sys
from typing import Any

import click

from ..errors import ConfigError, Error
from ..file_names import refusing_unspellable_names, restart_in_utf8
from ..version import __version__
from .admin import admin, submit
from .daemons import backup, server, site
from .dashboard import dashboard
from .exit_codes import exit_code
from .jobs import check, simulate, stop
from .kits import keygen, provision
from .new import new
from .output import say, verbose
from .owner import owner
from .report import report


class _Commands(click.Group):
    """The group of all commands. It ends one that raises an `Error` with its text and exit code, and no traceback."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        restart_in_utf8()
        return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # as on stderr, a character that the encoding lacks is escaped
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with refusing_unspellable_names():
                return super().invoke(ctx)
        except Error as error:
            for line in error.faults if isinstance(error, ConfigError) else [str(error)]:
                say(line, sys.stderr)
            ctx.exit(exit_code(error))
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(
    cls=_Commands,
    commands=[
        *(new, check, simulate, stop, report, dashboard),
        *(provision, keygen, server, site, owner, backup, submit, admin),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="ccwf")
@verbose
def main() -> None:
    """Train and evaluate one model across sites that share neither data nor trust in a coordinator."""
    atexit.register(gc.freeze)  # spares the exit several searches of every module for garbage
