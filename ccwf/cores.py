"""How many cores this process may use, which in a container or a service can be far fewer than the machine has."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cores(process: Path = Path("/proc/self")) -> int:
    """The cores that its affinity allows, or its CPU quota if that is less. A part of a core counts as one."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (quota for group in _control_groups(process) if (quota := _quota_of(group)))
    return min([allowed, *map(math.ceil, quotas)])


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's control groups for the CPU, and of those above them, whose quotas bind it too."""
    try:
        memberships = os.fsdecode((process / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((process / "mountinfo").read_bytes()).splitlines()
    except OSError:  # this is not Linux
        return
    groups = {}  # by the type of their file system
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(path)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = Path(path)
    for mount in mounts:
        place, _, kind = mount.partition(" - ")
        if (group := groups.get(kind.partition(" ")[0])) is None:
            continue
        top, point = place.split(" ")[3:5]  # a container's mount shows only the groups from `top` down
        within = group.relative_to(top) if group.is_relative_to(top) else Path()
        yield from (point / folder for folder in (within, *within.parents))


def _quota_of(group: Path) -> float | None:
    """A group's quota in cores. Without one, its file is missing, or says `max` in version 2 and -1 in version 1."""
    with suppress(OSError, ValueError):
        quota, period = (group / "cpu.max").read_text().split()
        return int(quota) / int(period)
    with suppress(OSError):
        if (microseconds := int((group / "cpu.cfs_quota_us").read_text())) > 0:
            return microseconds / int((group / "cpu.cfs_period_us").read_text())
    return None
