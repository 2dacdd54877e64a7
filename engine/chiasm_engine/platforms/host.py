"""The cores that this process may use, which in a container are fewer than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    """The CPU quota, in cores, of this process's cgroup and of each one above it."""
    try:
        entries = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in entries:
        if not controllers:  # cgroup v2
            root, names = cgroups, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = cgroups / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            try:
                quota, period = " ".join((root / group / n).read_text() for n in names).split()
            except OSError:
                continue
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)


def usable_cores(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: a thread too many gets the whole process throttled.
    return max(1, math.floor(min([cores or 1, *_quotas(cgroups, membership)])))
