"""A script that runs in a thread of the job process."""

import runpy
import sys
from collections.abc import Callable

from ..workflow.context import Context
from . import api
from .host import Host
from .link import Setting
from .session import Session


class ThreadHost(Host):
    def __init__(self, title: str, setting: Setting, ctx: Context, argv: list[str]) -> None:
        super().__init__(title, setting, ctx)
        self._argv = argv

    def prepare(self) -> Callable[[], None]:
        sys.argv = list(self._argv)
        session = Session(self.setting, self)
        api.attach(session)
        return lambda: self._run_script(session)

    def _run_script(self, session: Session) -> None:
        try:
            runpy.run_path(self._argv[0], run_name="__main__")
        except SystemExit as error:
            if error.code not in (None, 0):
                raise
        finally:
            api.attach(None)
        session.save_state()
