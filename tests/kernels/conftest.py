import os

import pytest

from engine.backends.cpu import abi
from engine.backends.cpu.device import CpuDevice


@pytest.fixture(scope="session", params=abi.INSTRUCTION_SETS)
def device(request):
    """Each set of kernels, on more threads than divide the work evenly."""
    library = abi.load_library(os.environ.get("KERNEL_LIBRARY"))
    if request.param not in abi.instruction_sets(library):
        pytest.skip(f"this processor cannot run {request.param}")
    device = CpuDevice(3, request.param, library)
    yield device
    device.close()
