"""`ccwf.simulate`: check a job, run it on this machine, and leave its result in a workspace."""

import asyncio
import os
import uuid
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
from ..report.record import Recorder, write_result
from ..report.result import JobResult
from ..workflow.events import Event, JobStarted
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
) -> JobResult:
    """Run a job folder to its end. A job that fails returns a result too; one that is wrong raises `ConfigError`."""
    return Simulation.prepare(job, sites, workspace, data, from_values(overrides or {}), relay).run(lambda event: None)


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

    def run(self, watch: Callable[[Event], None]) -> JobResult:
        """On KeyboardInterrupt the job is aborted and its result written, before the interrupt goes on."""
        interrupted: Future[str] = Future()
        # A thread of its own, since the caller's may have a running loop, as in a notebook.
        with open_workspace(self.workspace, [self.spec.folder, *self.data.values()]), ThreadPoolExecutor(1) as pool:
            running = pool.submit(asyncio.run, self._run(watch, interrupted))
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

    async def _run(self, watch: Callable[[Event], None], interrupted: Future[str]) -> None:
        from ..workflow.protocol import Order
        from .processes import run_processes

        spec, recorder = self.spec, Recorder()
        order = Order(str(uuid.uuid4()), self.bundle.digest, self.overrides, self.sites)

        def emit(event: Event) -> None:
            recorder.add(event)
            watch(event)

        emit(JobStarted(order.job, spec.name, self.sites, order.bundle, spec.overrides, spec.seed))
        stop = asyncio.wrap_future(interrupted)
        await run_processes(order, self.bundle, self.workspace, self.data, self.relay, emit, stop)
        write_result(recorder.document(), self.workspace)


def _absolute(path: Where) -> Path:
    return Path(path).expanduser().absolute()
