"""The memory and processors that this job may use: the machine's, or its control group's."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP, HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_bytes() -> int:
    available = psutil.virtual_memory().available
    for group in _groups("memory"):
        limit = _words(group, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group, "memory.stat")
            usage = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # Cached files count as usage too, but they make way.
            available = min(available, int(limit[0]) - usage.get("anon", usage.get("total_rss", 0)))
    return available


def processor_quota() -> int | None:
    """How many processors' worth of time a container grants. It still shows all of the host's."""
    quotas = (_words(g, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for g in _groups("cpu"))
    limited = (quota for quota in quotas if quota and quota[0].isdigit())
    return min((math.ceil(int(quota) / int(period)) for quota, period in limited), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of cgroups. All limits hold."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (HIERARCHY / controllers / group for group in (own, *own.parents))


def _words(group: Path, *names: str) -> list[str]:
    files = (group / name for name in names)
    return [word for file in files if file.is_file() for word in file.read_text().split()]
