"""The host's memory: how much there really is, and buffers that really give it back."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import psutil
from numpy.typing import NDArray

from engine.memory.ledger import Lease
from engine.units import format_bytes


@dataclass(frozen=True)
class Capacity:
    total_bytes: int
    free_bytes: int  # Counting the page cache, which the system takes back when it must.


def host_capacity(root: Path = Path("/")) -> Capacity:
    """The machine's memory, or less where a control group sets a limit."""
    machine = psutil.virtual_memory()
    limits = [Capacity(machine.total, machine.available), *_control_group_limits(root)]
    return Capacity(min(limit.total_bytes for limit in limits), min(limit.free_bytes for limit in limits))


def _control_group_limits(root: Path) -> Iterator[Capacity]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # Version 2.
            mount, limit_file, usage_file, prefix = "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "sys/fs/cgroup/memory", "total_"
            limit_file, usage_file = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (relative, *relative.parents)):  # Any ancestor may limit us.
            with suppress(OSError, ValueError, KeyError):  # No such file, or "max": no limit at this level.
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = int(counters[f"{prefix}active_file"]) + int(counters[f"{prefix}inactive_file"])
                yield Capacity(limit, max(limit - usage + cache, 0))


class HostBuffer:
    """A mapping of its own, because the C allocator may keep what it is given back."""

    def __init__(self, lease: Lease) -> None:
        # The system overcommits: a mapping succeeds, and the process is killed when it is touched. So ask first.
        if (free_bytes := host_capacity().free_bytes) < lease.nbytes:
            raise MemoryError(f"{format_bytes(lease.nbytes)} were needed, and {format_bytes(free_bytes)} are free")
        try:
            self._mapping = mmap.mmap(-1, lease.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"{format_bytes(lease.nbytes)} could not be mapped: {error.strerror}") from error
        with suppress(AttributeError, OSError):  # Huge pages are only faster, and not every system has them.
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes: NDArray[np.uint8] = np.frombuffer(self._mapping, np.uint8)
        self.bytes[:: mmap.PAGESIZE] = 0  # Only a touched page is really held.
        self.address: int = self.bytes.ctypes.data

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        return self.bytes[offset : offset + nbytes].copy()

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self.bytes[offset : offset + data.size] = data

    def copy_from(self, offset: int, source: Self, source_offset: int, nbytes: int) -> None:
        self.bytes[offset : offset + nbytes] = source.bytes[source_offset : source_offset + nbytes]

    def free(self) -> None:
        del self.bytes
        self._mapping.close()  # Raises if a view of it has been kept.
