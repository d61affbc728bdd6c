"""Chooses the default number of CPU threads from the processor's cores and this process's limits."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# At the end of each stage, all threads wait for the slowest one's last item. ARM's little cores have 0.3 to 0.4 of a
# big core's capacity, and its middle cores and Intel's efficiency cores about 0.7.
MIN_SHARE_OF_CAPACITY = 0.5


@dataclass(frozen=True)
class Cpu:
    """One logical CPU, as Linux describes it in /sys/devices/system/cpu."""

    core: str  # The same for hyperthreads of one core.
    capacity: int  # Its speed, where the fastest has 1,024. It is 0 if the kernel does not say.
    has_l3_cache: bool


def usable_cores(root: Path = Path("/")) -> int:
    """Return how many physical cores are worth a thread, within this process's affinity and cgroup quota.

    Hyperthreads are not counted, because they share a core's arithmetic units and memory bandwidth. A slower core is
    counted, since its thread just takes fewer items, unless it is far slower. No thread is pinned: the system's
    scheduler puts busy threads on the faster cores first.
    """
    cores = _apple_cores() if sys.platform == "darwin" else _linux_cores(root)
    cores = cores or min(len(_allowed_cpus()), psutil.cpu_count(logical=False) or sys.maxsize)
    return min([cores, *_quotas(root)])


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _linux_cores(root: Path) -> int:
    """Count the allowed cores that are not far slower than the best of them. Return 0 if /sys does not list them."""
    cpus = [_read_cpu(root / f"sys/devices/system/cpu/cpu{number}") for number in _allowed_cpus()]
    if not all(cpu.core for cpu in cpus):
        return 0
    min_capacity = MIN_SHARE_OF_CAPACITY * max(cpu.capacity for cpu in cpus)
    cpus = [cpu for cpu in cpus if cpu.capacity >= min_capacity]
    # The cores of Intel's low-power island are outside the L3 cache, so they are slow to share data with the others.
    cpus = [cpu for cpu in cpus if cpu.has_l3_cache] or cpus
    return len({cpu.core for cpu in cpus})


def _read_cpu(folder: Path) -> Cpu:
    return Cpu(
        core=_read(folder / "topology/core_cpus_list") or _read(folder / "topology/thread_siblings_list"),
        capacity=int(_read(folder / "cpu_capacity") or 0),
        has_l3_cache=any(_read(level) == "3" for level in folder.glob("cache/index*/level")),
    )


def _apple_cores() -> int:
    """Count a Mac's cores, apart from its efficiency cores. Return 0 if the system does not tell them apart."""
    try:
        listing = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
    except OSError:
        return 0
    # The second level is not always the efficiency cores: an M5 Pro has "Super" and "Performance".
    names = dict(re.findall(r"^hw\.perflevel(\d+)\.name: (.*)", listing, re.MULTILINE))
    counts = re.findall(r"^hw\.perflevel(\d+)\.physicalcpu: (\d+)", listing, re.MULTILINE)
    return sum(int(cores) for level, cores in counts if level == "0" or names.get(level, "Efficiency") != "Efficiency")


def _quotas(root: Path) -> Iterator[int]:
    """Yield the CPU quota, in whole cores, of this process's cgroup and of each ancestor that has one.

    Threads beyond a quota would be throttled in the middle of their work.
    """
    for membership in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # Version 2.
            mount, names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (relative, *relative.parents)):
            with suppress(ValueError):  # The files are missing, or the quota is "max".
                quota_us, period_us = map(int, " ".join(_read(folder / name) for name in names).split())
                if quota_us > 0:
                    yield max(quota_us // period_us, 1)


def _read(path: Path) -> str:
    """Return a small file's text, or nothing if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
