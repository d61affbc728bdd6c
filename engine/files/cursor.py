"""GGUF's encoding of values, read with every length checked before it is believed."""

import struct
from mmap import mmap

import numpy as np

from engine.files.defects import Defect

# The largest real headers are some tens of MiB. Without a limit, a bad length could claim all the weights after it.
HEADER_LIMIT_BYTES = 256 << 20
NAME_LIMIT_BYTES = 0xFFFF
MAX_STRINGS = 1 << 22  # In one array. Zeros read as empty strings, so a bad count need not meet a bad length.

STRING, ARRAY = 8, 9
# GGUF's ids for its fixed-size values, with the letters that both struct and NumPy know them by.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
LENGTH = struct.Struct("<Q")


class Cursor:
    """A position in a header. `subject` says what is being read, for the message if that fails."""

    def __init__(self, data: mmap, position: int, subject: str) -> None:
        self._data = data
        self.position = position
        self.subject = subject

    def expect(self, size: int) -> None:
        """Check that `size` more bytes of header can exist."""
        end = self.position + size
        if end > HEADER_LIMIT_BYTES:
            raise Defect(f"corrupt metadata: {self.subject} claims to run to byte {end:,}, more than any header holds")
        if end > len(self._data):
            raise Defect(
                f"cut short in the metadata: {self.subject} needs {end:,} bytes, but the file has {len(self._data):,}"
            )

    def skip(self, size: int) -> int:
        """Step over `size` bytes and return where they start."""
        self.expect(size)
        self.position += size
        return self.position - size

    def take(self, size: int) -> bytes:
        return self._data[self.skip(size) : self.position]

    def u32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def u64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def name(self) -> str:
        size = self.u64()
        if size > NAME_LIMIT_BYTES:
            raise Defect(f"corrupt metadata: {self.subject} claims a name of {size:,} bytes")
        return self.take(size).decode(errors="replace")

    def skip_value(self) -> None:
        """Check the value here, type included, and step over it."""
        kind, count = self.u32(), 1
        if kind == ARRAY:
            kind, count = self.u32(), self.u64()
        if kind == STRING:
            self._skip_strings(count)
        elif kind in SCALARS:
            self.skip(count * struct.calcsize(SCALARS[kind]))
        elif kind == ARRAY:
            raise Defect(f"{self.subject} is an array of arrays, which is not supported")
        else:
            raise Defect(f"corrupt metadata: {self.subject} has the unknown value type {kind}")

    def value(self) -> object:
        """Decode a value that `skip_value` has checked: a scalar, a list of strings or a NumPy array."""
        kind = self.u32()
        if kind == STRING:
            return self._strings(1)[0]
        if kind != ARRAY:
            return struct.unpack("<" + SCALARS[kind], self.take(struct.calcsize(SCALARS[kind])))[0]
        kind, count = self.u32(), self.u64()
        if kind == STRING:
            return self._strings(count)
        dtype = np.dtype("<" + SCALARS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    # The next two loops run once per token and per merge, so they keep to local variables.

    def _skip_strings(self, count: int) -> None:
        self.expect(count * LENGTH.size)
        if count > MAX_STRINGS:
            raise Defect(f"corrupt metadata: {self.subject} claims {count:,} strings, more than any vocabulary has")
        data, position, read_length = self._data, self.position, LENGTH.unpack_from
        last_start = min(len(data), HEADER_LIMIT_BYTES) - LENGTH.size
        for _ in range(count):
            if position > last_start:
                self.expect(position + LENGTH.size - self.position)
            position += 8 + read_length(data, position)[0]
        self.skip(position - self.position)

    def _strings(self, count: int) -> list[str]:
        data, position, read_length = self._data, self.position, LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            position = start + read_length(data, position)[0]
            strings.append(data[start:position].decode("utf-8", "replace"))
        self.position = position
        return strings
