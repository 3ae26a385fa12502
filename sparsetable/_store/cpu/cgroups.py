"""The CPU quota that Linux's control groups put on this process."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The files with a group's quota and its period, by the type of file system: versions 1 and 2.
_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def cpus_in_quota(root: Path = Path("/")) -> int | None:
    """The whole CPUs that the tightest quota pays for, and at least one. None without a quota.

    A thread for the fraction would use the quota up early, and the kernel then stops all threads
    until the next period.
    """
    limits = []
    with suppress(OSError, ValueError):  # not Linux
        for folder, names in _groups(root):
            with suppress(OSError, ValueError):  # no quota can be set here, or it is "max"
                quota, period = (int(n) for name in names for n in _text(folder / name).split())
                if quota > 0:
                    limits.append(max(quota // period, 1))
    return min(limits, default=None)


def _groups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folders of this process's group and of its ancestors, as far as they are mounted."""
    own = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(name)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        _, _, _, top, mount, *_, kind, _, _ = line.split(" ")
        if kind in own:
            # A container may see only a branch of the tree, and the process may be outside it.
            with suppress(ValueError):
                below = own[kind].relative_to(_unescaped(top))
                for group in (below, *below.parents) if ".." not in below.parts else ():
                    yield root / _unescaped(mount).lstrip("/") / group, _FILES[kind]


def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
