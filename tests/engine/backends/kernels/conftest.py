import os

import pytest

from engine.backends.cpu import abi
from engine.backends.cpu.device import CpuDevice
from testkit.arm import ArmDevice
from testkit.devices import cuda_device

LIBRARY = abi.load_library(os.environ.get("KERNEL_LIBRARY"))
THREADS = 3  # More than divide the work evenly.
NEON_ON_QEMU = pytest.param("neon_on_qemu", marks=pytest.mark.arm)
INSTRUCTION_SETS = abi.instruction_sets(LIBRARY)
# To save time, a processor that has better runs all these tests on AVX-VNNI only in `make sanitize`. It differs from
# AVX2 only in its dot products, which test_instruction_sets.py compares.
if "avx_vnni" in INSTRUCTION_SETS[1:] and "KERNEL_LIBRARY" not in os.environ:
    INSTRUCTION_SETS.remove("avx_vnni")


def cpu_device(name):
    return ArmDevice(THREADS) if name == "neon_on_qemu" else CpuDevice(THREADS, name, LIBRARY)


@pytest.fixture(scope="session", params=[*INSTRUCTION_SETS, NEON_ON_QEMU, "cuda"])
def device(request):
    """Each set of kernels that this processor can run."""
    device = cuda_device() if request.param == "cuda" else cpu_device(request.param)
    yield device
    device.close()
