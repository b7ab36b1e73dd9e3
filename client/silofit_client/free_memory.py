"""The memory that this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

# Where a container sees its own limit, under cgroups 2 and 1. psutil reports the host's memory.
LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    for path in LIMIT_FILES:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            free = min(free, int(path.read_text()))
    return free
