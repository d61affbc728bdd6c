"""Measures the host's memory, cgroup limits included, and allocates buffers that return to the system when freed."""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import psutil
from numpy.typing import NDArray

from engine.memory.ledger import Lease
from engine.parallel import for_each
from engine.units import MIB, format_bytes

_TOUCHED_AT_ONCE_BYTES = 4 * MIB


@dataclass(frozen=True)
class Capacity:
    """A device's total and free memory, as measured at one moment."""

    total_bytes: int
    free_bytes: int  # Includes the page cache, which the system reclaims on demand.


def host_capacity(root: Path = Path("/")) -> Capacity:
    """Measure the host's total and free memory, reduced to the tightest cgroup limit if there is one."""
    machine = psutil.virtual_memory()
    limits = [Capacity(machine.total, machine.available), *_control_group_limits(root, machine.total)]
    return Capacity(min(limit.total_bytes for limit in limits), min(limit.free_bytes for limit in limits))


def _control_group_limits(root: Path, machine_bytes: int) -> Iterator[Capacity]:
    """Yield the capacity of each cgroup that limits this process to less than the machine's memory.

    This runs before every allocation, so it reads usage files only for those groups.
    """
    for limit_file, usage_file, counters_file, prefix in _control_groups(root):
        with suppress(OSError, ValueError, KeyError):  # No such file, or "max": no limit at this level.
            if (limit := int(_read(limit_file))) < machine_bytes:
                words = _read(counters_file).decode().split()
                counters = dict(zip(words[::2], words[1::2], strict=True))
                cache_bytes = int(counters[f"{prefix}active_file"]) + int(counters[f"{prefix}inactive_file"])
                yield Capacity(limit, max(limit - int(_read(usage_file)) + cache_bytes, 0))


def _control_groups(root: Path) -> Sequence[tuple[str, str, str, str]]:
    try:
        return _files_of(root, _read(f"{root}/proc/self/cgroup"))
    except OSError:
        return ()


@lru_cache(maxsize=1)
def _files_of(root: Path, memberships: bytes) -> Sequence[tuple[str, str, str, str]]:
    """List (limit file, usage file, statistics file, prefix of its keys) for each cgroup limit that may apply.

    `memberships` is the content of /proc/self/cgroup.
    """
    groups = []
    for membership in os.fsdecode(memberships).splitlines():
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # Version 2.
            mount, usage_file, prefix = "sys/fs/cgroup", "memory.current", ""
            limit_files = ["memory.max", "memory.high"]  # Past the second, the kernel slows the process to a crawl.
        elif "memory" in controllers.split(","):
            mount, prefix = "sys/fs/cgroup/memory", "total_"
            limit_files, usage_file = ["memory.limit_in_bytes"], "memory.usage_in_bytes"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (relative, *relative.parents)):  # Any ancestor may limit us.
            usage = (f"{folder}/{usage_file}", f"{folder}/memory.stat", prefix)
            groups += [(f"{folder}/{limit_file}", *usage) for limit_file in limit_files]
    return groups


def _read(path: str) -> bytes:
    """Read a small /proc or /sys file, in three system calls where `open` would make seven or more."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)


class HostBuffer:
    """The host memory behind one lease. It is a separate mmap, because malloc may keep memory that is freed.

    Making one commits every page at once, and raises MemoryError if that much is not free. A caller that is about
    to write all of it may turn `commits` off, and its writes then commit the pages.
    """

    def __init__(self, lease: Lease, threads: int = 1, *, commits: bool = True) -> None:
        # Because of overcommit, mmap would succeed and the process be killed on first touch. So check first.
        if (free_bytes := host_capacity().free_bytes) < lease.nbytes:
            raise MemoryError(f"{format_bytes(lease.nbytes)} were needed, and {format_bytes(free_bytes)} are free")
        try:
            self._mapping = mmap.mmap(-1, lease.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"{format_bytes(lease.nbytes)} could not be mapped: {error.strerror}") from error
        with suppress(AttributeError, OSError):  # Huge pages are only faster, and not every system has them.
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes: NDArray[np.uint8] = np.frombuffer(self._mapping, np.uint8)
        if commits:
            for_each(self._touch, range(0, lease.nbytes, _TOUCHED_AT_ONCE_BYTES), threads)
        self.address: int = self.bytes.ctypes.data
        self.unpin: Callable[[], None] | None = None  # Set by a card that has pinned this memory.

    def _touch(self, start: int) -> None:
        """Write a zero to each system page in the 4 MiB from `start`, so that the system really commits the memory."""
        self.bytes[start : start + _TOUCHED_AT_ONCE_BYTES : mmap.PAGESIZE] = 0

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        return self.bytes[offset : offset + nbytes].copy()

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target` from `offset` on. For a step's few bytes, this is much quicker than NumPy."""
        with memoryview(self._mapping) as view:
            target[:] = view[offset : offset + len(target)]

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self.bytes[offset : offset + data.size] = data

    def read_beside_steps(self, offset: int, out: NDArray[np.uint8]) -> NDArray[np.uint8]:
        out[:] = self.bytes[offset : offset + out.size]
        return out

    def write_beside_steps(self, offset: int, data: NDArray[np.uint8]) -> None:
        self.write(offset, data)

    def copy_from(self, offset: int, source: Self, source_offset: int, nbytes: int) -> None:
        self.bytes[offset : offset + nbytes] = source.bytes[source_offset : source_offset + nbytes]

    def free(self) -> None:
        if self.unpin:
            self.unpin()
        del self.bytes
        self._mapping.close()  # Raises if a view of it has been kept.
