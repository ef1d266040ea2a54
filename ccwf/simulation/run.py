"""`ccwf.simulate`: check a job, run it on this machine, and leave its result in a workspace."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ..errors import ConfigError
from ..job.bundle import Bundle, files_of, make_bundle
from ..job.load import load_job
from ..job.overrides import from_values
from ..job.spec import JobSpec, choose_sites
from ..process.nursery import LIBRARIES, Nursery, open_nursery
from ..report.result import FILE_NAME, JobResult
from ..workflow.events import Event
from ..workflow.sources import imports_in
from .resources import Backend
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
    backend: Literal["processes", "pool", "ray"] = "processes",
    cpus_per_site: float | None = None,
    gpus_per_site: float | None = None,
    backend_config: Mapping[str, Any] | None = None,
) -> JobResult:
    """Run a job folder to its end. A job that fails returns a result too; one that is wrong raises `ConfigError`."""
    chosen = Backend(backend, cpus_per_site, gpus_per_site, dict(backend_config or {}))
    simulation = Simulation.prepare(job, sites, workspace, data, from_values(overrides or {}), relay, chosen)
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
    backend: Backend

    @classmethod
    def prepare(
        cls,
        job: Where,
        sites: int | Sequence[str] | None,
        workspace: Where | None,
        data: Where | None,
        overrides: dict[str, str],
        relay: bool,
        backend: Backend,
    ) -> "Simulation":
        backend.check()
        if relay and backend.name != "processes":
            raise ConfigError(f"the backend {backend.name} passes models in memory, so it has no use for --relay.")
        spec = load_job(Path(job).expanduser(), overrides, sites)
        backend.check_executor(spec.executor)
        names = choose_sites(spec, sites)
        if sites is None and isinstance(spec.sites, int):  # only now can the names in arguments be checked
            spec = load_job(Path(job).expanduser(), overrides, names)
        paths = data_paths(data, names)
        directory = _absolute(Path("runs", spec.name) if workspace is None else workspace).resolve()
        return cls(spec, make_bundle(spec.folder), overrides, names, directory, paths, relay, backend)

    def run(self, watch: Callable[[Event], None], resume: bool) -> JobResult:
        """On KeyboardInterrupt the job is aborted and its result written, before the interrupt goes on."""
        interrupted: Future[str] = Future()
        inputs = [self.spec.folder, *self.data.values()]
        # A thread of its own, since the caller's may have a running loop, as in a notebook.
        with (
            open_workspace(self.workspace, inputs, keep=resume),
            self._nursery() as nursery,
            ThreadPoolExecutor(1) as pool,
        ):
            running = pool.submit(asyncio.run, self._run(watch, resume, nursery, interrupted))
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

    def _nursery(self) -> AbstractContextManager[Nursery | None]:
        """Started first of all, so that it imports while this process does."""
        if self.backend.name != "processes":
            return nullcontext()
        environment = self.backend.site_environments(len(self.sites))[0]
        sources = [bytes(code) for name, (_, code) in files_of(self.bundle.data).items() if name.endswith(".py")]
        return open_nursery(environment, [name for name in LIBRARIES if imports_in(sources, name)])

    async def _run(
        self, watch: Callable[[Event], None], resume: bool, nursery: Nursery | None, interrupted: Future[str]
    ) -> None:
        from ..job.orders import make_order
        from .federation import run_federation
        from .history import resumed_order, write_history

        order = make_order(self.spec, self.bundle.digest, self.overrides, self.sites)
        if resume:
            order = resumed_order(self.workspace, order, self.bundle)
            (self.workspace / FILE_NAME).unlink(missing_ok=True)
        stop = asyncio.wrap_future(interrupted)
        try:
            await run_federation(
                order, self.bundle, self.workspace, self.data, self.relay, self.backend, nursery, watch, stop
            )
        finally:
            write_history(self.workspace, order.job)


def data_paths(data: Where | None, sites: Sequence[str]) -> dict[str, Path]:
    paths = {} if data is None else {site: _absolute(os.fspath(data).replace("{site}", site)) for site in sites}
    if missing := [path for path in dict.fromkeys(paths.values()) if not os.path.exists(path)]:  # noqa: PTH110
        faults = [f"--data: {path} does not exist." for path in missing[:10]]
        if len(missing) == len(sites) > 1 and sites[0] == "site-1":
            faults.append("If the data is filed under other names, give the sites those, as in --sites north,south.")
        raise ConfigError(*faults)
    return paths


def _absolute(path: Where) -> Path:
    return Path(path).expanduser().absolute()
