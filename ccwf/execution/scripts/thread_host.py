"""A script that runs in a thread of the executor's process."""

import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from ...client import api
from ...client.messages import Setting
from ...client.session import ScriptSession
from ...workflow.context import Context
from .host import ScriptHost

THREAD_PATIENCE = 5.0  # seconds for the threads that a script leaves running, which may never end


class ThreadHost(ScriptHost):
    """The host of a script that runs in a thread of this process, and so gets its weights without a copy."""

    def __init__(
        self, title: str, setting: Setting, ctx: Context, argv: list[str], main: Callable[[], None] | None = None
    ) -> None:
        """`main` is the script's code. Without it, that is the file which `argv` begins with."""
        super().__init__(title, setting, ctx)
        self._argv = argv
        self._main = main or (lambda: runpy.run_path(argv[0], run_name="__main__"))
        self._thread: threading.Thread | None = None

    def prepare(self) -> Callable[[], None]:
        sys.argv = list(self._argv)
        session = ScriptSession(self.setting, self)
        api.attach(session)
        return lambda: self._run_script(session)

    def close(self) -> None:
        """Let the script end, and then wait a little for the threads that it has started.

        Those are daemon threads like the script's own, so Python would not wait for them.
        """
        with self._exit_ends_only_the_script():
            super().close()
        if self.run.dismissed:
            return
        deadline = time.monotonic() + THREAD_PATIENCE
        threads = self._threads_in_the_jobs_code()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            self.warn(f"{self.title} ended before some threads that it had started, and those were stopped")

    @contextmanager
    def _exit_ends_only_the_script(self) -> Iterator[None]:
        """Turn an `os._exit` of the script into SystemExit. It would end this process before that has told its end."""
        exit_process = os._exit
        process = os.getpid()

        def exit_script(status: int) -> NoReturn:
            if os.getpid() == process and threading.current_thread() is self._thread:
                raise SystemExit(status)
            exit_process(status)

        os._exit = exit_script
        try:
            yield
        finally:
            os._exit = exit_process

    def _threads_in_the_jobs_code(self) -> list[threading.Thread]:
        frames = sys._current_frames()

        def is_in_the_jobs_code(thread: threading.Thread) -> bool:
            frame = frames.get(thread.ident or 0)
            files = [entry.f_code.co_filename for entry, _ in traceback.walk_stack(frame)] if frame else []
            return any(Path(file).is_relative_to(self.setting.folder) for file in files)

        return [thread for thread in threading.enumerate() if thread.daemon and is_in_the_jobs_code(thread)]

    def _run_script(self, session: ScriptSession) -> None:
        self._thread = threading.current_thread()
        try:
            self._run_to_its_end()
            session.save_state()  # while it is attached, since a patched trainer still adds to its state
        finally:
            api.attach(None)

    def _run_to_its_end(self) -> None:
        try:
            self._main()
        except SystemExit as error:
            if error.code not in (None, 0):
                raise
