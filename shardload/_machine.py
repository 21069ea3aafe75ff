"""The cores and memory that this process may really use, container limits counted."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

#: `cache="auto"` keeps a data set on a GPU if it takes at most this share of its memory.
DEVICE_CACHE_SHARE = 0.05


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    quotas = [words for words in _cgroup_values("cpu.max") if len(words) == 2]
    quotas += [
        quota + period
        for quota, period in zip(
            _cgroup_values("cpu.cfs_quota_us"), _cgroup_values("cpu.cfs_period_us"), strict=False
        )
    ]
    limits += [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min(limits))


def usable_memory() -> int:
    limits = [1 << 62]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [int(words[0]) for words in _cgroup_values(name) if words[0].isdigit()]
    return min(limits)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardload"


def _cgroup_values(name: str) -> list[list[str]]:
    """The words of each such file. Limits can change at any time, so they are read anew."""
    values = []
    for file in _cgroup_files(name):
        with suppress(OSError):
            values.append(file.read_text().split())
    return [words for words in values if words]


@cache
def _cgroup_files(name: str) -> list[Path]:
    """In the process's control group and each one above it (v1 and v2)."""
    controller, files = name.partition(".")[0], []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for level in (Path(group), *Path(group).parents):
                    files.append(Path("/sys/fs/cgroup", controllers, *level.parts[1:], name))
    return list(filter(os.path.exists, files))
