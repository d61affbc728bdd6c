"""Lists the weight types that Parkade can compute with. Their ids and sizes are those of the GGUF format."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockType:
    """A GGUF weight type, such as Q4_K, which stores `block_weights` weights in each `block_bytes` bytes.

    A row of a matrix is a whole number of blocks. A float type has one weight in each block.
    """

    name: str
    gguf_id: int
    block_weights: int
    block_bytes: int
    has_grid: bool = False  # Whether its blocks hold indices into a fixed table of weights or their magnitudes.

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
Q2_K = BlockType("Q2_K", 10, 256, 84)
Q3_K = BlockType("Q3_K", 11, 256, 110)
Q4_K = BlockType("Q4_K", 12, 256, 144)
Q5_K = BlockType("Q5_K", 13, 256, 176)
Q6_K = BlockType("Q6_K", 14, 256, 210)
IQ1_S = BlockType("IQ1_S", 19, 256, 50, has_grid=True)
IQ1_M = BlockType("IQ1_M", 29, 256, 56, has_grid=True)
IQ2_XXS = BlockType("IQ2_XXS", 16, 256, 66, has_grid=True)
IQ2_XS = BlockType("IQ2_XS", 17, 256, 74, has_grid=True)
IQ2_S = BlockType("IQ2_S", 22, 256, 82, has_grid=True)
IQ3_XXS = BlockType("IQ3_XXS", 18, 256, 98, has_grid=True)
IQ3_S = BlockType("IQ3_S", 21, 256, 110, has_grid=True)
IQ4_NL = BlockType("IQ4_NL", 20, 32, 18)
IQ4_XS = BlockType("IQ4_XS", 23, 256, 136)
MXFP4 = BlockType("MXFP4", 39, 32, 17)
NVFP4 = BlockType("NVFP4", 40, 64, 36)
Q1_0 = BlockType("Q1_0", 41, 128, 18)
Q2_0 = BlockType("Q2_0", 42, 64, 18)
PQ2_0 = BlockType("PQ2_0", 142, 128, 34)  # Prism's variant of Q2_0. Prism's earlier files give it Q2_0's id, 42.
PTQ1_0 = BlockType("PTQ1_0", 143, 128, 28)  # Prism's variant of TQ1_0, with five ternary weights in a byte.
# These two are for tables of indices, and never for a matrix.
I32 = BlockType("I32", 26, 1, 4)
I64 = BlockType("I64", 27, 1, 8)

BLOCK_TYPES = (
    *(F32, F16, BF16),
    *(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS),
    *(MXFP4, NVFP4, Q1_0, Q2_0, PQ2_0, PTQ1_0),
)
