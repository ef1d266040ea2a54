"""Training code as a command with processes of its own, one of which uses `ccwf.client`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import ccwf

from . import placeholders
from .script_base import ScriptBase, is_inside, script_faults

if TYPE_CHECKING:
    from ccwf.client.messages import Setting
    from ccwf.execution.scripts.host import ScriptHost


class CommandExecutor(ScriptBase):
    """The executor of `executor: {command: ...}`. It starts a program, and gives it tasks over a socket."""

    command: str
    launch_once: bool = True
    """False starts the command anew for each task."""

    _line_argument: ClassVar[str] = "command"

    @property
    def _launch_once(self) -> bool:
        return self.launch_once

    def _check_code(self, home: Path) -> Iterable[tuple[str, str]]:
        """Check the command line and its script. The program is not looked for, since only the sites need it."""
        if not placeholders.split(self.command):
            yield "command", "command is empty. Try 'python train.py'."
        script = self._script_name()
        if re.fullmatch(r"[\w./-]+", script) and is_inside(script):
            yield from (("command", fault) for fault in script_faults(home / script, script))

    def _starts(self, folder: Path) -> tuple[Path, list[str]] | None:
        with suppress(ccwf.Error):  # `check` reports a line that cannot be split
            return folder / self.directory, placeholders.split(self.command)
        return None

    def _make_host(self, home: Path, setting: Setting, ctx: ccwf.Context) -> ScriptHost:
        from ccwf.execution.scripts.process_host import ProcessHost

        script = self._script_name()
        title = f"the command for {script}" if script else "the command"
        host = ProcessHost(title, setting, ctx, placeholders.expand(self.command, ctx))
        if not self.launch_once:
            return host
        try:
            host.start()  # before its first task, so that all sites start theirs side by side
        except ccwf.Error:
            host.close()
            raise
        return host

    def _script_name(self) -> str:
        """The first Python file that the command names, if any."""
        return next((word for word in placeholders.split(self.command) if word.endswith(".py")), "")
