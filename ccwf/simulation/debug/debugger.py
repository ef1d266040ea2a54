"""Noticing that the person at the debugger wants to end the run.

`q` and Ctrl-C raise an exception in the job's code. The engine would take that for one site's fault, and go on to the
same breakpoint at the next site. So they are noticed here first.
"""

import bdb
import os
import pdb  # noqa: T100
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any


@contextmanager
def noticing_quit(folder: Path, on_quit: Callable[[], None]) -> Iterator[None]:
    """Call `on_quit` when pdb or a debugger built on it is quit, or when a signal interrupts the program.

    `folder` is the job's.
    """
    set_quit = bdb.Bdb.set_quit

    def quit_debugger(debugger: bdb.Bdb) -> None:
        on_quit()
        set_quit(debugger)

    def interrupt(number: int, frame: FrameType | None) -> None:
        on_quit()
        raise KeyboardInterrupt

    with ExitStack() as stack:
        _replace(stack, bdb.Bdb, "set_quit", quit_debugger)
        if not _has_other_debugger():
            _replace(stack, sys, "breakpointhook", partial(_start_pdb, folder))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.default_int_handler:
                    stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _has_other_debugger() -> bool:
    """Whether the user or an IDE has chosen what `breakpoint()` does."""
    if os.environ.get("PYTHONBREAKPOINT"):
        return True
    if str(getattr(sys.breakpointhook, "__module__", "")).startswith("debugpy."):
        # A notebook's kernel imports debugpy, whose `breakpoint()` does nothing until an editor connects to it.
        return bool(sys.modules["debugpy"].is_client_connected())
    return sys.breakpointhook is not sys.__breakpointhook__


def _replace(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _start_pdb(folder: Path, *, header: str | None = None, **options: Any) -> None:
    """Do what `breakpoint()` does, but with a pdb that leaves Ctrl-C to end the run."""

    class InterruptiblePdb(pdb.Pdb):
        """Whichever pdb is in place by now, since a notebook puts its own there."""

        def get_stack(self, *arguments: Any) -> tuple[list[tuple[FrameType, int]], int]:
            """Begin at the job's code, so that `where` does not list the engine's frames above it."""
            stack, current = super().get_stack(*arguments)
            is_jobs = [Path(frame.f_code.co_filename).is_relative_to(folder) for frame, _ in stack[: current + 1]]
            start = is_jobs.index(True) if any(is_jobs) else 0
            return stack[start:], current - start

        def cmdloop(self, intro: Any = None) -> None:
            try:
                super().cmdloop(intro)
            except KeyboardInterrupt:
                self.message("")
                self.set_quit()

    debugger = InterruptiblePdb(nosigint=True)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1), **options)
