"""Running a job that the server has deployed at a site, once the site may."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

from ...errors import Error, is_disk_fault
from ...process.launch import Launcher
from ...protocol.events import Warned
from ...protocol.messages import Activity, Configure, Died, Down, FromJobProcess, View
from ...protocol.requests import Readiness
from ...trust.certificates import Signed
from ..job_records import RUNNING
from .ruling import StoppedByOwner
from .signals import marked_running

_FOR_OWNER = "waiting for its owner"


@dataclass(frozen=True)
class AdmittedJob:
    """The runner of a job that may run. While it does, the owner's console can see that."""

    launcher: Launcher
    holding_budget: Callable[[], AbstractContextManager[None]] = nullcontext
    """Keeps what the job has reserved of the privacy budget, until its process is gone."""
    watch: Callable[[FromJobProcess], None] = lambda message: None
    """Sees each message of the job's process, and how that ended, before the server does."""

    @property
    def card(self) -> Signed:
        return self.launcher.card

    async def run_process(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        def watch_and_tell(message: FromJobProcess) -> None:
            self.watch(message)
            tell(message)

        with self.holding_budget(), ExitStack() as stack:
            try:
                if self.launcher.site.deployed:
                    stack.enter_context(marked_running(self.launcher.directory))
            except OSError as error:
                return Died(f"cannot run the job: {error.strerror} ({RUNNING})", unfit=True)
            death = await self.launcher.run_process(inbox, watch_and_tell)
            self.watch(death)
            return death


@dataclass(frozen=True, kw_only=True)
class HeldJob:
    """The runner of a job that was deployed before it may run here. It starts no process until it may.

    A tolerant job starts without the sites that have not approved it, and they join it when they do. A running job
    also comes to this if its site restarts under a stricter policy.
    """

    site: str
    card: Signed
    admit: Callable[[Sequence[View]], AdmittedJob | Readiness]
    """Accepts the job with the views that have come so far, or says what it waits for, or raises a refusal."""
    changed: Callable[[], Awaitable[None]]
    """Returns when `admit` may have another answer."""

    async def run_process(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        held: list[Down] = []
        warned = False
        action = _FOR_OWNER

        async def hold_messages() -> None:
            while True:
                held.append(message := await inbox.get())
                if isinstance(message, Configure):
                    tell(Activity(0, action, None, working=False))

        holding = asyncio.create_task(hold_messages())
        try:
            while True:
                while not inbox.empty():
                    held.append(inbox.get_nowait())
                answer = self.admit([message for message in held if isinstance(message, View)])
                if isinstance(answer, AdmittedJob):
                    break
                action = "waiting for room on its disk" if answer.state == "no_room" else _FOR_OWNER
                if answer.state != "fetching" and not warned:
                    warned = True
                    tell(Warned(self.site, "", None, f"{self.site} takes no part while it waits ({answer.reason})"))
                await self.changed()
        except Error as error:
            return refusal(error)
        finally:
            holding.cancel()
        tell(Activity(0, "loading the job", None, working=True))
        for message in held:
            inbox.put_nowait(message)
        return await answer.run_process(inbox, tell)


def refusal(error: Error) -> Died:
    """How the server is told that this site will not run a job, or not go on with it."""
    if isinstance(error, StoppedByOwner):
        return Died(str(error), refused=True, by_owner=True)
    if is_disk_fault(error):
        return Died(f"cannot run the job: {error}", unfit=True)
    return Died(f"it refused the job: {error}", refused=True)
