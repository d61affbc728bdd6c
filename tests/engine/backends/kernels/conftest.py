import os

import pytest

from engine.backends.cpu import abi
from engine.backends.cpu.device import CpuDevice
from testkit.arm import ArmDevice
from testkit.devices import cuda_device

LIBRARY = abi.load_library(os.environ.get("KERNEL_LIBRARY"))
THREADS = 3  # More than divide the work evenly.
CPU_KERNELS = [*abi.instruction_sets(LIBRARY), pytest.param("neon_on_qemu", marks=pytest.mark.arm)]


def cpu_device(name):
    return ArmDevice(THREADS) if name == "neon_on_qemu" else CpuDevice(THREADS, name, LIBRARY)


@pytest.fixture(scope="session", params=[*CPU_KERNELS, "cuda"])
def device(request):
    """Each set of kernels that this processor can run."""
    device = cuda_device() if request.param == "cuda" else cpu_device(request.param)
    yield device
    device.close()
