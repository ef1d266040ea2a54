"""Training code as a script that uses `ccwf.client`, run in a thread of the executor's process."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import ccwf

from . import placeholders
from .script_base import ScriptBase, is_inside, script_faults

if TYPE_CHECKING:
    from ccwf.client.messages import Setting
    from ccwf.execution.scripts.host import ScriptHost


class ScriptExecutor(ScriptBase):
    """The executor of `executor: {script: ...}`. It runs a Python file as `__main__`, in a thread of this process."""

    script: str
    args: str = ""

    _line_argument: ClassVar[str] = "args"
    _main: Callable[[Path, ccwf.Context], None] | None = None
    """What an integration runs in place of the file, which then only names the script. It is given the directory."""

    def _check_code(self, home: Path) -> Iterable[tuple[str, str]]:
        if is_inside(self.script):
            yield from (("script", fault) for fault in script_faults(self._path(home), self.script))
        else:
            yield "script", f"the script {self.script!r} must be inside the job folder."
        placeholders.split(self.args)

    def _starts(self, folder: Path) -> tuple[Path, list[str]]:
        home = folder / self.directory
        return home, [str(self._path(home))]

    def _make_host(self, home: Path, setting: Setting, ctx: ccwf.Context) -> ScriptHost:
        """Make the host, and leave the start of the script to its first task.

        Started now, the script would draw random numbers while the initial model is being built from the same ones.
        """
        from ccwf.execution.scripts.thread_host import ThreadHost

        path = self._path(home)
        argv = [str(path), *placeholders.expand(self.args, ctx)]
        if self._main is None:
            sys.path.insert(0, str(path.parent))
        if setting.torch:
            with suppress(ImportError):  # the script will say so, with its line
                import_module("torch")  # this takes seconds, which all sites can now spend side by side
        return ThreadHost(self.script, setting, ctx, argv, self._main and functools.partial(self._main, home, ctx))

    def _path(self, home: Path) -> Path:
        paths = [home / self.script, home / "custom" / self.script]
        return next(filter(Path.is_file, paths), paths[0])
