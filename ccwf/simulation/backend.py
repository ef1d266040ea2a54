"""How a simulation runs its sites, and what each may use of the hardware."""

import math
import os
import subprocess
from importlib.util import find_spec
from typing import Any, Literal

from msgspec import Struct

from ..codec import encode
from ..cores import cores
from ..errors import ConfigError
from ..options import option
from ..workflow.executor import Executor

BACKENDS = ("processes", "pool", "ray")
LEAST_SHARE = 0.001  # of a core or a GPU
_ROUNDING = 1e-9  # added before a quotient is rounded down, since 0.3 / 0.1 is a little less than 3
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Backend(Struct, frozen=True):
    """A simulation's backend, with the share of cores and GPUs that one site gets."""

    name: Literal["processes", "pool", "ray"] = "processes"
    cpus: float | None = None
    """For each site, or None if the user did not say. So is `gpus`."""
    gpus: float | None = None
    config: dict[str, Any] = {}
    """The arguments of `ray.init`."""
    debug: bool = False
    """Whether the job runs in the caller's own thread instead, with the threads that a site would have."""

    @property
    def pooled(self) -> bool:
        """Whether the sites share the pool's engine, and do not each have processes of their own."""
        return self.debug or self.name != "processes"

    @property
    def title(self) -> str:
        """What a message calls it."""
        return option("--debug") if self.debug else f"the backend {self.name}"

    @property
    def cpus_per_site(self) -> float:
        return 1 if self.cpus is None else self.cpus

    def check(self) -> None:
        """Raise ConfigError if a setting is wrong, or asks for more than this machine has."""
        if self.name not in BACKENDS:
            raise ConfigError(f"there is no backend {self.name!r}. Choose from {', '.join(BACKENDS)}.")
        if not _is_share(self.cpus_per_site):
            raise ConfigError(
                f"{option('--cpus-per-site')} must be a number of at least {LEAST_SHARE}, not {self.cpus!r}."
            )
        if self.gpus and not _is_share(self.gpus):
            raise ConfigError(
                f"{option('--gpus-per-site')} must be 0 or a number of at least {LEAST_SHARE}, not {self.gpus!r}."
            )
        try:
            encode(self)  # it will be sent to the engine's process
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ConfigError(
                f"{option('--backend-config')} and the shares of a site take only plain values: {error}."
            ) from None
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            raise ConfigError(
                f"{option('--gpus-per-site')} is a fraction of one GPU or a whole number, not {self.gpus:g}."
            )
        if self.config and self.name != "ray":
            raise ConfigError(
                f"{option('--backend-config')} is for ray.init, so it needs {option('--backend', 'ray')}."
            )
        if self.name == "ray" and self.debug:
            raise ConfigError(
                f"{option('--debug')} runs the job in this process. Leave out {option('--backend', 'ray')}."
            )
        if self.name == "ray" and find_spec("ray") is None:
            raise ConfigError("the backend ray needs Ray. Install it with: pip install 'ccwf[ray]'")
        if not self.config:  # else only Ray knows what its nodes have
            self.local_slots(1)

    def check_executor(self, executor: Executor | None) -> None:
        if self.pooled and executor is not None and not executor.poolable:
            if self.debug:
                raise ConfigError(
                    f"a script or command needs a process for each site, and {option('--debug')} runs all sites in "
                    "this one. Write train and evaluate as functions, or have the script wait for a remote debugger, "
                    "such as debugpy."
                )
            raise ConfigError(
                f"a script or command needs a process for each site, and the backend {self.name} shares its workers "
                "among the sites. Simulate it with the backend processes, or write train and evaluate as functions."
            )

    def environment(self) -> dict[str, str]:
        """The environment variables that keep a process, which runs one site's task at a time, within its share."""
        shared = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if self.gpus and self.gpus < 1 else {}
        return dict.fromkeys(_THREAD_LIMITS, str(max(int(self.cpus_per_site), 1))) | shared

    def debug_environment(self, sites: int) -> dict[str, str]:
        """What a site's task would have on this backend, as far as that bears on its result."""
        return self.site_environments(sites)[0] if self.name == "processes" else self.environment()

    def local_slots(self, wanted: int) -> list[dict[str, str]]:
        """The environment of each process that this machine has room for, up to `wanted`."""
        room = int(cores() / self.cpus_per_site + _ROUNDING)
        if room == 0:
            raise ConfigError(
                f"{option('--cpus-per-site')} is {self.cpus_per_site:g}, but this machine has {cores()} cores."
            )
        count = min(room, wanted)
        visible = _gpu_slots(self.gpus, count) if self.gpus else [""] * count
        return [self.environment() | {"CUDA_VISIBLE_DEVICES": devices} for devices in visible]

    def site_environments(self, sites: int) -> list[dict[str, str]]:
        """Each site's environment on the backend `processes`, where all sites run at once.

        Unless the user gave shares, the sites see all GPUs, and divide the cores among them.
        """
        slots = self.local_slots(sites)
        unset = set() if self.gpus is not None else {"CUDA_VISIBLE_DEVICES"}
        share: dict[str, str] = {}
        if self.cpus is None:
            unset |= set(_THREAD_LIMITS)
            if not any(name in os.environ for name in _THREAD_LIMITS):
                share = dict.fromkeys(_THREAD_LIMITS, str(max(cores() // sites, 1)))
        slots = [{name: value for name, value in slot.items() if name not in unset} for slot in slots]
        return [slots[site % len(slots)] | share for site in range(sites)]


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and LEAST_SHARE <= value < math.inf


def _gpu_slots(share: float, wanted: int) -> list[str]:
    """CUDA_VISIBLE_DEVICES for each process that can have `share` GPUs, up to `wanted`. They are spread evenly."""
    devices = _devices()
    group_size = math.ceil(share)
    starts = range(0, len(devices) - group_size + 1, group_size)
    groups = [",".join(devices[start : start + group_size]) for start in starts]
    if not groups:
        raise ConfigError(f"{option('--gpus-per-site')} is {share:g}, but this machine shows {len(devices)} GPUs.")
    processes_per_group = max(int(1 / share + _ROUNDING), 1)
    return (groups * processes_per_group)[:wanted]


def _devices() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [device.strip() for device in visible.split(",") if device.strip() not in ("", "-1")]
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listed.splitlines()))]
