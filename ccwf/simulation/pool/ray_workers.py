"""The workers of the backend `ray`: actors on a Ray of this job's own, or on a cluster that exists."""

import asyncio
import functools
import logging
import os
import site
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from ...codec import decode, encode
from ...cores import cores
from ...errors import ConfigError, Error, describe
from ...execution.model_stream import from_bytes_with_models, to_bytes_with_models
from ...logs import log
from ...process.environment import REFUSE_BREAKPOINTS
from ...protocol.messages import FromCode
from ...tensors.frozen.split_model import FrozenPart, SplitModel
from ..backend import Backend
from .dispatcher import CLOSE_PATIENCE, MAX_TRIES, OpenSlot, Slot, WorkerDied
from .worker import Batch, PoolWorker, TaskResult, WorkerSetup

# Ray ends an actor by killing it and its children. So an orphaned shell removes its files, once its input closes.
_SWEEPER = 'exec 3<&0; (read _ <&3; rm -rf "$0") &'


class RayWorker:
    """The Ray actor around a `PoolWorker`. Batches and results cross as bytes, so Ray pickles nothing of ours.

    It is set up by `prepare`, since Ray reports a constructor's exception as a death.
    """

    _sweeper: subprocess.Popen[bytes]
    _worker: PoolWorker
    _frozen: FrozenPart | None = None
    """The last frozen part that it was sent, which later batches only name."""

    def prepare(self, encoded_setup: bytes, home: str | None) -> None:
        if home is not None:
            os.environ["HOME"] = home
        if os.environ.get("PYTHONBREAKPOINT") != "0":  # Ray's own would wait for a remote debugger without a word
            os.environ["PYTHONBREAKPOINT"] = REFUSE_BREAKPOINTS
        scratch = Path(tempfile.mkdtemp(prefix="ccwf-")).resolve()
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEPER, scratch], stdin=subprocess.PIPE, start_new_session=True
        )
        self._sweeper.wait()
        setup: WorkerSetup = decode(encoded_setup, WorkerSetup)
        if not os.access(setup.scratch, os.W_OK):  # this node does not share the workspace
            setup = structs.replace(
                setup,
                server_directory=str(scratch / "server"),
                sites_directory=str(scratch / "sites"),
                scratch=str(scratch),
                reaches_logs=False,
            )
        self._worker = PoolWorker(setup)

    def run(self, encoded_batch: bytes) -> bytes:
        batch: Batch = from_bytes_with_models(encoded_batch, Batch, self._frozen)
        self._frozen = _last_frozen_part(batch) or self._frozen
        return to_bytes_with_models(self._worker.run(batch))

    def close(self) -> None:
        self._worker.close()


def _last_frozen_part(batch: Batch) -> FrozenPart | None:
    return next((call.model.frozen for call in reversed(batch.calls) if isinstance(call.model, SplitModel)), None)


@asynccontextmanager
async def ray_workers(
    backend: Backend, setup: WorkerSetup, on_logged: Callable[[FromCode], None]
) -> AsyncIterator[list[OpenSlot]]:
    """Connect to Ray, and give a slot for each actor that its nodes have room for.

    Logged values come back with their task's result, so `on_logged` is not called.

    Connecting blocks the loop, which is harmless before the job's first timer is set. It stays in the main thread,
    since the processes of a local Ray die with the thread that started them.
    """
    config = backend.config | {"address": backend.config.get("address") or "local"}
    home = str(Path.home()) if config["address"] == "local" else None
    with _connected(config, Path(setup.scratch, "ray-home")) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count = min(room_for_workers(backend, nodes), len(setup.order.sites))
        environment = backend.environment() | ({} if backend.gpus else {"CUDA_VISIBLE_DEVICES": ""})
        actors = ray.remote(RayWorker).options(
            num_cpus=backend.cpus_per_site,
            num_gpus=backend.gpus or 0,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": environment},  # so the process starts with them, before Ray imports NumPy
        )
        preparation = (ray.put(encode(setup)), home)
        log.info("Ray has %d nodes, and the job takes %d workers on them", len(nodes), count)
        yield [functools.partial(_open, ray, actors, preparation)] * count


def room_for_workers(backend: Backend, nodes: list[dict[str, float]]) -> int:
    cpus = backend.cpus_per_site
    gpus = backend.gpus or 0

    def room(node: Mapping[str, float]) -> int:
        by_cpus = int(node.get("CPU", 0) / cpus + 1e-9)
        devices = int(node.get("GPU", 0))
        if not gpus:
            return by_cpus
        return min(by_cpus, devices * int(1 / gpus + 1e-9) if gpus < 1 else int(devices // gpus))

    if total := sum(map(room, nodes)):
        return total
    sizes = dict.fromkeys(f"{node.get('CPU', 0):g} CPUs and {node.get('GPU', 0):g} GPUs" for node in nodes)
    raise ConfigError(
        f"no node of the Ray cluster has the {cpus:g} CPUs and {gpus:g} GPUs that a site needs. Its nodes have "
        f"{', or '.join(sizes)}. Ask for fewer CPUs or GPUs per site."
    )


@asynccontextmanager
async def _open(ray: Any, actors: Any, preparation: tuple[Any, ...]) -> AsyncIterator[Slot]:
    """Start an actor. This yields only once it is ready, so an actor that Ray cannot place holds no task."""
    idle = False
    kept = b""  # the digest of the frozen part that the actor has

    async def run(batch: Batch) -> list[TaskResult]:
        nonlocal idle, kept
        idle = False
        try:
            reply = await actor.run.remote(to_bytes_with_models(batch, kept))
        except ray.exceptions.RayError as error:
            log.warning("%s", error)
            raise WorkerDied(f"the worker or its node died (Ray says {type(error).__name__})") from None
        idle = True
        if frozen := _last_frozen_part(batch):
            kept = frozen.digest
        results: list[TaskResult] = from_bytes_with_models(reply, list[TaskResult])
        return results

    for tries in range(1, MAX_TRIES + 1):
        actor = actors.remote()
        try:
            try:
                await actor.prepare.remote(*preparation)
            except ray.exceptions.RayError as error:
                if tries < MAX_TRIES and not isinstance(error, ray.exceptions.RayTaskError):
                    continue
                log.error("%s", error)
                advice = "Each node needs this version of ccwf, and the libraries that the job imports."
                raise Error(f"a Ray worker cannot start: {str(error).strip().splitlines()[-1]} {advice}") from None
            yield run
            return
        finally:
            if idle:
                with suppress(ray.exceptions.RayError, TimeoutError):
                    async with asyncio.timeout(CLOSE_PATIENCE):
                        await actor.close.remote()
            ray.kill(actor)


@contextmanager
def _connected(config: Mapping[str, Any], home: Path) -> Iterator[Any]:
    changes = {"RAY_USAGE_STATS_ENABLED": "0"}
    local = config["address"] == "local"
    with ExitStack() as stack:
        if local:
            # Even with its statistics off, Ray asks the cloud providers' metadata services where it runs, unless
            # the home directory has this file. So its processes get a home of their own; see `RayWorker.prepare`.
            home.mkdir()
            (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
            changes |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
            changes["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this means the loopback address
        defaults = {"logging_level": logging.ERROR}
        if local:  # Ray's own count of cores knows no affinity, and no quota but a container's
            defaults |= {"include_dashboard": False, "num_cpus": cores()}
        with _environment(changes):
            try:
                import ray

                stack.callback(ray.shutdown)
                ray.init(**{**defaults, **config})
            except Exception as error:
                action = "start Ray" if local else f"reach the Ray cluster at {config['address']}"
                raise ConfigError(f"cannot {action}: {describe(error)}. Check the backend config.") from None
        yield ray


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
