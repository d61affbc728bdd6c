from cupy.cuda import driver, runtime
from cupy.cuda.memory import Memory, PinnedMemory, set_allocator
from cupy.cuda.stream import Event, Graph, Stream
from tests.emulator import machine

__all__ = ["Device", "Event", "Graph", "Memory", "PinnedMemory", "Stream", "driver", "runtime", "set_allocator"]


class Device:
    def __init__(self, device=None):
        self.id = machine.current.enter().ordinal if device is None else device

    def use(self):
        machine.current.use(self.id)
        return self
