"""From `--device` to a device, with the reason, or with the fix."""

import ctypes
from importlib.util import find_spec
from typing import NamedTuple

from engine.backends.cpu.device import CpuDevice
from engine.backends.cuda.footprint import CudaFootprint
from engine.backends.device import Device
from engine.errors import DeviceLost, StartupError
from engine.memory.footprint import Footprint
from engine.settings import EngineSettings

LEAST_COMPUTE_CAPABILITY = 75  # Turing: the first with int8 tensor cores.
INSTALL_CUPY = "install Parkade's cuda13 extra (driver 580 or later) or cuda12 extra: pip install '.[cuda13]'"


class Choice(NamedTuple):
    name: str  # `cpu` or `cuda:N`.
    reason: str

    @property
    def footprint(self) -> Footprint:
        return Footprint() if self.name == "cpu" else CudaFootprint()


def choose_device(settings: EngineSettings) -> Choice:
    """A device that is named is taken on trust, so that a card can be planned for without being present."""
    if settings.device != "auto":
        return Choice("cuda:0" if settings.device == "cuda" else settings.device, "named by --device")
    # CuPy takes a second and much memory to import, which a machine with no driver should not pay.
    obstacle = _cuda_obstacle(0) if _has_driver() else "no NVIDIA driver is installed"
    return Choice("cpu", obstacle) if obstacle else Choice("cuda:0", "it is the first CUDA card")


def open_device(choice: Choice, settings: EngineSettings) -> Device:
    if choice.name == "cpu":
        return CpuDevice(settings.threads)
    ordinal = int(choice.name.removeprefix("cuda:"))
    if obstacle := _cuda_obstacle(ordinal):
        raise StartupError(f"--device {settings.device}: {obstacle}; or use --device cpu")
    from engine.backends.cuda.device import CudaDevice

    return CudaDevice(ordinal)


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _cuda_obstacle(ordinal: int) -> str | None:
    if find_spec("cupy") is None:
        return f"CuPy is not installed: {INSTALL_CUPY}"
    try:
        from engine.backends.cuda import driver

        count = driver.card_count()
        if ordinal >= count:
            return f"there is no card {ordinal}: CUDA sees {count}, numbered from 0 (check CUDA_VISIBLE_DEVICES)"
        name, capability = driver.describe(ordinal)
    except ImportError as error:
        return f"CuPy cannot be imported ({' '.join(str(error).split()):.200}): {INSTALL_CUPY}"
    except DeviceLost as error:
        if "InsufficientDriver" in str(error):
            return "the NVIDIA driver is missing or too old: install 580 or later for cuda13, 525 or later for cuda12"
        return f"CUDA has no card to offer ({error}): check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if capability < LEAST_COMPUTE_CAPABILITY:
        return f"the {name} is sm_{capability}, and the kernels need sm_{LEAST_COMPUTE_CAPABILITY} (RTX 20) or later"
    return None
