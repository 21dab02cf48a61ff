"""Count the CPUs that this thread may keep busy."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_count() -> int:
    """Count the CPUs in the thread's affinity mask, up to the process's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, quota())


@functools.cache
def quota() -> int:
    """Return the smallest CPU limit that Linux's control groups set, such as a container's."""
    return min(_limits(), default=sys.maxsize)


def _limits() -> Iterator[int]:
    try:
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            root, names = _GROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = _GROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # Each ancestor's limit holds too. In a container, the root may be the group itself.
        own = PurePosixPath(path.lstrip("/"))
        for group in own, *own.parents:
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / group / name).read_text() for name in names)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    yield math.ceil(allowed / period)


def is_loader_worker() -> bool:
    """Return whether this process is a torch DataLoader worker, which shares the CPUs."""
    info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return info is not None and info() is not None
