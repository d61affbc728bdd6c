import math
import platform

import pytest

from api.errors import CommandError
from benchmarks import machine
from engine.units import KIB, MIB


@pytest.mark.slow
def test_the_probe_compiles_and_reports(monkeypatch):
    monkeypatch.setattr(machine, "MIN_BUFFER_BYTES", 8 * MIB)
    monkeypatch.setattr(machine, "BUFFER_OVER_CACHES", 0)
    monkeypatch.setattr(machine, "SUSTAINED_MS", 10)
    with machine.compiled_probe(threads=2) as processor:
        limits, reads_per_s = processor.limits(), processor.reads_per_s(8 * MIB)
    assert 0 < reads_per_s < math.inf
    assert 0 < limits.read_bytes_per_s < math.inf and 0 < limits.int8_operations_per_s < math.inf
    assert limits.instruction.startswith(("AVX" if platform.machine() == "x86_64" else "NEON", "plain C"))


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent-cc"))
    with pytest.raises(CommandError, match=r"limits: .*absent-cc"), machine.compiled_probe(1):
        pass


def test_a_shared_cache_counts_once(tmp_path):
    for core in range(4):
        for index, size, sharers in [(2, "512K", str(core)), (3, "32768K", "0-1" if core < 2 else "2-3")]:
            folder = tmp_path / f"cpu{core}/cache/index{index}"
            folder.mkdir(parents=True)
            (folder / "size").write_text(f"{size}\n")
            (folder / "shared_cpu_list").write_text(f"{sharers}\n")
    assert machine.cache_bytes(tmp_path) == 4 * 512 * KIB + 2 * 32 * MIB
