"""What running on a card costs, beyond a program's own operands. Arithmetic only, so `plan` needs no card."""

from engine.memory.footprint import Footprint
from engine.memory.ledger import Item
from engine.programs import ops
from engine.programs.program import Program
from engine.units import KIB, MIB

INPUT_BYTES = 2 * MIB
MOST_GRAPHS = 12
GRAPH_BYTES_PER_OP = 8 * KIB  # An allowance: the driver does not say. `make gpu-check` compares it with what it takes.

SPLITS = 32
MOST_SPLIT_ROWS = 64  # More rows than this fill a card without splitting their context.


def splits_context(program: Program) -> bool:
    return program.shape.rows <= MOST_SPLIT_ROWS


class CudaFootprint(Footprint):
    granule_bytes = 2 * MIB

    def standing(self, op_count: int) -> dict[Item, int]:
        return {Item.INPUTS: INPUT_BYTES, Item.GRAPHS: MOST_GRAPHS * op_count * GRAPH_BYTES_PER_OP}

    def workspace_bytes(self, program: Program) -> int:
        """For each query and split of the context: its part of the output, its top score and its total odds."""
        if not splits_context(program):
            return 0
        attends = [op for op in program.ops if isinstance(op, ops.Attend)]
        values = max((op.out.width // op.kv.head_dim * (op.kv.head_dim + 2) for op in attends), default=0)
        return program.shape.rows * SPLITS * values * 4
