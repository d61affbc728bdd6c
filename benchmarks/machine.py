"""Measures the machine's memory bandwidth and int8 peak, with `machine.c` on the CPU or `card.py` on a card."""

import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from api.errors import CommandError
from benchmarks.card import Reading
from engine.units import KIB, MIB

MIN_BUFFER_BYTES = 512 * MIB
BUFFER_OVER_CACHES = 8
READ_CARD = [sys.executable, "-m", "benchmarks.card"]
PASSES = 2  # For each read pattern. With so few, the measurement is short enough to repeat in every round.
SUSTAINED_MS = 300
MIN_STEP_BYTES = 4 * MIB  # The program reads whole chunks of about half this.


@dataclass(frozen=True)
class Limits:
    """One reading of the hardware's limits. `instruction` names the instruction that reached the int8 peak."""

    read_bytes_per_s: float
    int8_operations_per_s: float  # A multiply-add counts as two operations.
    instruction: str


Probe = Callable[[], Limits]


@dataclass(frozen=True)
class Processor:
    """The compiled `machine.c`, and the number of threads to run it on."""

    program: str
    threads: int

    def limits(self) -> Limits:
        read, _, multiplied, instruction = self._run(max(MIN_BUFFER_BYTES, BUFFER_OVER_CACHES * cache_bytes()), 0)
        return Limits(float(read), float(multiplied), instruction)

    def reads_per_s(self, step_bytes: float) -> float:
        """Return how many times a second the best loop can read a buffer of this size, again and again.

        That is the floor of a decode step that reads as much. Like decode's speed it is a mean, and not the best pass.
        """
        _, sustained, *_ = self._run(max(round(step_bytes), MIN_STEP_BYTES), SUSTAINED_MS)
        return float(sustained) / step_bytes

    def _run(self, wanted_bytes: int, sustained_ms: int) -> list[str]:
        buffer_bytes = min(wanted_bytes, psutil.virtual_memory().available // 2)
        arguments = (self.threads, buffer_bytes, PASSES, sustained_ms)
        return _output_of([self.program, *map(str, arguments)]).split(maxsplit=3)


@contextmanager
def compiled_probe(threads: int) -> Iterator[Processor]:
    """Compile `machine.c` for this processor, for the length of the block. It will run on `threads` threads."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/machine", str(Path(__file__).with_suffix(".c"))
        _output_of([*compiler, "-std=gnu11", "-O3", native, "-pthread", source, "-o", program])
        yield Processor(program, threads)


def read_card() -> Reading:
    """Measure the first card in a child process, so that this process holds none of its memory."""
    return msgspec.json.decode(_output_of(READ_CARD), type=Reading)


def card_limits() -> Limits:
    floors = read_card().floors
    return Limits(floors.read_bytes_per_s, floors.int8_operations_per_s, "int8 tensor cores")


def processor_name() -> str:
    with suppress(OSError, IndexError):
        return str(re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0])
    return platform.machine()


def cache_bytes(root: Path = Path("/sys/devices/system/cpu")) -> int:
    """Return the total size of the processor's caches, counting shared ones once, or 0 if the system does not say."""
    sizes_kib = {}
    for cache in root.glob("cpu*/cache/index*"):
        with suppress(OSError, ValueError):
            sharers, size = ((cache / name).read_text().strip() for name in ("shared_cpu_list", "size"))
            sizes_kib[cache.name, sharers] = int(size.removesuffix("K"))
    return sum(sizes_kib.values()) * KIB


def _output_of(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", "").strip() or error
        raise CommandError(f"could not measure the machine's limits: {reason}") from None
