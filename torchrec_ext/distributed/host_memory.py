"""How much host memory this machine's processes may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The mount point and the limit's file, by the controller's name in /proc: cgroup v2, then v1.
_CGROUP_LIMITS = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def get_host_memory_limit(root: Path = Path("/")) -> int:
    """Returns the physical memory in bytes, or the cgroup limit of a pod or Slurm job if lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _find_limit_files(root):
        with suppress(OSError, ValueError):  # The file is absent, or holds "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _find_limit_files(root: Path) -> Iterator[Path]:
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CGROUP_LIMITS:
                (mount, name), cgroup = _CGROUP_LIMITS[controller], Path(path.lstrip("/"))
                yield from (root / mount / level / name for level in (cgroup, *cgroup.parents))
