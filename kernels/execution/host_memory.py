"""Measures the host memory that this process may still allocate."""

from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_MEMBERSHIP_PATH, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroup v2 and v1: the limit's file, and the statistic that counts against it.
CGROUP_LIMIT_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def get_free_host_bytes() -> int:
    """Return the smallest of the available memory and the remaining ulimit and cgroup quotas."""
    free_bytes = [
        psutil.virtual_memory().available,
        *_iterate_ulimit_free_bytes(),
        *_iterate_cgroup_free_bytes(),
    ]
    return max(0, min(free_bytes))


def _iterate_ulimit_free_bytes() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - used_bytes


def _iterate_cgroup_free_bytes() -> Iterator[int]:
    """Yield for the process's cgroups and their ancestors, where SLURM and Docker set limits."""
    if not CGROUP_MEMBERSHIP_PATH.exists():
        return
    for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_LIMIT_FILES:
            continue
        limit_file, statistic = CGROUP_LIMIT_FILES[controller]
        process_group = Path(name.lstrip("/"))
        for group in (process_group, *process_group.parents):
            directory = CGROUP_ROOT / controller / group
            try:
                limit = int((directory / limit_file).read_text())
                tokens = (directory / "memory.stat").read_text().split()
                yield limit - int(tokens[tokens.index(statistic) + 1])
            except (OSError, ValueError):  # the group is not readable, or has no limit
                continue
