"""The server's own cgroups, and how much its machine or container has to give."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

UNIFIED = ""  # what /proc/self/cgroup calls the v2 hierarchy


@dataclass(frozen=True)
class Machine:
    memory_bytes: int
    cores: float
    processes: int


def own_cgroups() -> dict[str, Path]:
    """The folder of this process's cgroup, by v1 controller or UNIFIED."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields, _, rest = line.partition(" - ")
        root, target = (_unescape(field) for field in fields.split()[3:5])
        kind, *_, options = rest.split()
        if kind in ("cgroup", "cgroup2"):
            for controller in options.split(",") if kind == "cgroup" else [UNIFIED]:
                mounts[controller] = root, target
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in set(controllers.split(",")) & mounts.keys():
            root, target = mounts[controller]
            if Path(path).is_relative_to(root) and ".." not in Path(path).parts:
                found[controller] = Path(target, Path(path).relative_to(root))
    return found


def measure() -> Machine:
    memory = [psutil.virtual_memory().total]
    cores: list[float] = [len(os.sched_getaffinity(0))]
    pids = [
        int(Path(f"/proc/sys/kernel/{name}").read_text()) for name in ("pid_max", "threads-max")
    ]
    for own in set(own_cgroups().values()):
        for folder in (own, *own.parents):
            memory += _numbers(folder, "memory.max", "memory.limit_in_bytes")
            pids += _numbers(folder, "pids.max")
            share = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            if len(share) == 2:
                cores.append(share[0] / share[1])
        memory += _inherited_memory_limit(own)
    return Machine(min(memory), min(cores), min(pids))


def _inherited_memory_limit(folder: Path) -> list[int]:
    """v1 tells the lowest limit of all ancestors, also of those that a container cannot see."""
    stat = folder / "memory.stat"
    text = stat.read_text() if os.access(stat, os.R_OK) else ""
    return [int(limit) for limit in re.findall(r"hierarchical_memory_limit (\d+)", text)]


def _numbers(folder: Path, *names: str) -> list[int]:
    """Leaves out "max" and -1, which stand for no limit."""
    files = [folder / name for name in names if os.access(folder / name, os.R_OK)]
    return [int(word) for file in files for word in file.read_text().split() if word.isdecimal()]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
