from tests.emulator.errors import CUDADriverError

__all__ = ["CUDADriverError"]
