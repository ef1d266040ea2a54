"""`ccwf.simulate`: check a job, run it on this machine, and leave its result in a workspace."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import ConfigError
from ..job.bundle import Bundle, make_bundle
from ..job.load import load_job
from ..job.overrides import from_values
from ..job.spec import JobSpec, choose_sites
from ..report.result import FILE_NAME, JobResult
from ..workflow.events import Event
from .workspace import open_workspace

Where: TypeAlias = str | os.PathLike[str]


def simulate(
    job: Where,
    *,
    sites: int | Sequence[str] | None = None,
    workspace: Where | None = None,
    data: Where | None = None,
    overrides: Mapping[str, Any] | None = None,
    relay: bool = False,
    resume: bool = False,
) -> JobResult:
    """Run a job folder to its end. A job that fails returns a result too; one that is wrong raises `ConfigError`."""
    simulation = Simulation.prepare(job, sites, workspace, data, from_values(overrides or {}), relay)
    return simulation.run(lambda event: None, resume)


@dataclass(frozen=True)
class Simulation:
    spec: JobSpec
    bundle: Bundle
    overrides: dict[str, str]
    sites: tuple[str, ...]
    workspace: Path
    data: dict[str, Path]
    relay: bool

    @classmethod
    def prepare(
        cls,
        job: Where,
        sites: int | Sequence[str] | None,
        workspace: Where | None,
        data: Where | None,
        overrides: dict[str, str],
        relay: bool,
    ) -> "Simulation":
        spec = load_job(Path(job).expanduser(), overrides, sites)
        names = choose_sites(spec, sites)
        if sites is None and isinstance(spec.sites, int):  # only now can the names in arguments be checked
            spec = load_job(Path(job).expanduser(), overrides, names)
        paths = {} if data is None else {name: _absolute(os.fspath(data).replace("{site}", name)) for name in names}
        if missing := [path for path in dict.fromkeys(paths.values()) if not os.path.exists(path)]:  # noqa: PTH110
            raise ConfigError(*(f"--data: {path} does not exist." for path in missing[:10]))
        directory = _absolute(Path("runs", spec.name) if workspace is None else workspace).resolve()
        return cls(spec, make_bundle(spec.folder), overrides, names, directory, paths, relay)

    def run(self, watch: Callable[[Event], None], resume: bool) -> JobResult:
        """On KeyboardInterrupt the job is aborted and its result written, before the interrupt goes on."""
        interrupted: Future[str] = Future()
        inputs = [self.spec.folder, *self.data.values()]
        # A thread of its own, since the caller's may have a running loop, as in a notebook.
        with open_workspace(self.workspace, inputs, keep=resume), ThreadPoolExecutor(1) as pool:
            running = pool.submit(asyncio.run, self._run(watch, resume, interrupted))
            try:
                running.exception()
            except BaseException:
                interrupted.set_result("it was interrupted")
                while not running.done():
                    with suppress(KeyboardInterrupt):  # stopping takes a moment, and must not be cut short
                        running.exception()
                raise
            running.result()
        return JobResult.load(self.workspace)

    async def _run(self, watch: Callable[[Event], None], resume: bool, interrupted: Future[str]) -> None:
        from ..job.orders import make_order
        from .history import resumed_order, write_history
        from .processes import run_processes

        order = make_order(self.spec, self.bundle.digest, self.overrides, self.sites)
        if resume:
            order = resumed_order(self.workspace, order, self.bundle)
            (self.workspace / FILE_NAME).unlink(missing_ok=True)
        stop = asyncio.wrap_future(interrupted)
        try:
            await run_processes(order, self.bundle, self.workspace, self.data, self.relay, watch, stop)
        finally:
            write_history(self.workspace, order.job)


def _absolute(path: Where) -> Path:
    return Path(path).expanduser().absolute()
