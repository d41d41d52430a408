"""The process that biggae runs in: the memory and processors that it may use, and its settings."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP, HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Speed training up, by settings that last as long as the process. The command line calls it.

    glibc then keeps up to 512 MiB of freed memory, so that a step faults no fresh pages in. In a
    container, libraries that are yet to be imported get as many threads as it has processors.
    """
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that older versions accept
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    if (quota := processor_quota()) and quota < (psutil.cpu_count(logical=False) or 0):
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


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
            member = PurePosixPath(path.lstrip("/"))
            yield from (HIERARCHY / controllers / group for group in (member, *member.parents))


def _words(group: Path, *names: str) -> list[str]:
    files = (group / name for name in names)
    return [word for file in files if file.is_file() for word in file.read_text().split()]
