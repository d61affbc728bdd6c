"""The weight types that Parkade computes on. Ids and sizes are the GGUF format's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockType:
    """A row of a matrix is a whole number of blocks. A float type's block is one weight."""

    name: str
    gguf_id: int
    block_weights: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_weights * self.block_bytes


F32 = BlockType("F32", 0, 1, 4)
F16 = BlockType("F16", 1, 1, 2)
BF16 = BlockType("BF16", 30, 1, 2)
Q4_0 = BlockType("Q4_0", 2, 32, 18)
Q4_1 = BlockType("Q4_1", 3, 32, 20)
Q5_0 = BlockType("Q5_0", 6, 32, 22)
Q5_1 = BlockType("Q5_1", 7, 32, 24)
Q8_0 = BlockType("Q8_0", 8, 32, 34)
Q4_K = BlockType("Q4_K", 12, 256, 144)
Q5_K = BlockType("Q5_K", 13, 256, 176)
Q6_K = BlockType("Q6_K", 14, 256, 210)

BLOCK_TYPES = (F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K)
