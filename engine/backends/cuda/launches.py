"""Turns a program into kernel launches: it decides which operations to fuse, and picks each kernel and grid.

Grids are sized for the program's shape, which may have more rows than a step uses. Blocks for the unused rows
return at once.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import assert_never

from engine.backends import records
from engine.backends.cuda import attention, deepseek, dflash, matmuls, norms
from engine.backends.cuda.launch import THREADS, Launch, OpQueue, with_its_quantise
from engine.backends.cuda.modules import COMMON, DELTA_NET, HADAMARD, LAYER_NORM, RANK, ROUTING, embedding_module
from engine.backends.cuda.tiles import Choices, Tile
from engine.programs import ops
from engine.programs.deepseek_ops import DeepSeekOp
from engine.programs.dflash_ops import DFlashOp
from engine.programs.operands import BLOCK_VALUES, MAX_DELTA_DIM
from engine.programs.program import Program
from engine.units import ceil_div

SAMPLE_THREADS, RANK_THREADS = 1024, 1024
CONVOLVED_ROWS = 8
# Up to this many rows, one block computes a whole DeltaNet head and fuses its norm. With more, it is faster to divide
# the head among blocks and launch the norm separately.
MAX_WHOLE_HEAD_ROWS = 16
MAX_RUNS_AT_ONCE = 8  # This many sequences fill a card. Most steps have fewer, and even an idle block takes time.


def launches_of(program: Program, choices: Choices | None = None) -> list[Launch]:
    """Return the launches that run a program, in order, using the kernels that `choices` selects."""
    queue, launches, start = OpQueue(program, choices or Choices()), [], 0
    while queue.pending:
        made = list(_take(queue, queue.pending.popleft()))
        end = len(program.ops) - len(queue.pending)
        launches += [launch._replace(sources=launch.sources or tuple(program.ops[start:end])) for launch in made]
        start = end
    return launches


def retiled(program: Program, launch: Launch, tile: Tile) -> list[Launch]:
    """Return the launches that do the work of `launch`, a fused matmul, with the kernel or kernels of `tile` instead.

    That is one launch, unless `tile` stands for the unfused kernels. Then each fused operation is launched separately
    too: a SwiGLU, a convolution, or a norm that `launch` began or finished.
    """
    if not tile.tiling:
        return launches_of(replace(program, ops=(*launch.deferred, *launch.sources)), Choices(is_plain=True))
    first = launch.sources[0]
    assert isinstance(first, ops.MatMul)
    return [matmuls.with_tile(launch, tile, program.shape.rows_of(first.x) * first.x.terms)]


def _take(queue: OpQueue, op: ops.Op) -> Iterator[Launch]:
    """Yield the launches for `op`, taking from the queue any following operations that they can fuse."""
    if isinstance(op, DeepSeekOp):
        yield from deepseek.launches(queue, op)
        return
    if isinstance(op, DFlashOp):
        yield dflash.launch(queue, op)
        return
    match op:
        case ops.Embed():
            module, kernel = embedding_module(op.table.type), f"embed<{op.table.type.name}>"
            yield Launch(module, kernel, (queue.rows(op.out),), THREADS, (queue.record(op),))
        case ops.Angles():
            yield queue.by_value(COMMON, "angles", op.out, queue.record(op))
        case ops.Norm():
            yield norms.norm(queue, op)
        case ops.LayerNorm():
            yield Launch(LAYER_NORM, "layer_norm", (queue.rows(op.out),), THREADS, (queue.with_quantise(op),))
        case ops.Activate():
            yield queue.by_value(LAYER_NORM, "activate_rows", op.out, queue.with_quantise(op))
        case ops.Quantise():
            yield queue.by_value(COMMON, "quantise", op.x, queue.record(op))
        case ops.MatMul():
            yield from matmuls.matmuls(queue, op)
        case ops.MaskedMatMul():
            yield matmuls.masked_matmul(queue, op)
        case ops.StoreKV():
            yield attention.store(queue, op)
        case ops.CodeTiles():
            yield attention.code_tiles(queue, op)
        case ops.Rope():
            yield attention.rotate_and_store(queue, op)
        case ops.Attend():
            yield from attention.attend(queue, op)
        case ops.SwiGLU() | ops.GLU():
            yield queue.by_value(COMMON, "gate", op.out, queue.with_quantise(op))
        case ops.Select():
            yield queue.by_value(COMMON, "select_outputs", op.out, queue.record(op))
        case ops.Sample():
            yield Launch(COMMON, "sample", (queue.rows(op.out),), SAMPLE_THREADS, (queue.record(op),))
        case ops.TopK():
            yield Launch(RANK, "rank", (queue.rows(op.out),), RANK_THREADS, (queue.record(op),))
        case ops.NormRope():
            yield attention.norm_rope(queue, op)
        case ops.GateHeads():
            yield attention.gate_heads(queue, op)
        case ops.Hadamard():
            yield _hadamard(queue, op)
        case ops.Convolve():
            grid = (ceil_div(queue.rows(op.out), CONVOLVED_ROWS), ceil_div(op.out.width, THREADS))
            yield Launch(DELTA_NET, "convolve", grid, THREADS, (queue.record(op),))
        case ops.DeltaRule():
            yield _delta_rule(queue, op)
        case ops.GatedNorm():
            yield queue.by_head(DELTA_NET, "gated_norm", _gated_norm(queue, op))
        case ops.Route() | ops.Dispatch():
            yield _route_and_dispatch(queue, op)
        case ops.ExpertProduct():
            yield matmuls.expert_matmul(queue, op)
        case ops.Mix():
            yield queue.by_value(ROUTING, "mix", op.out, queue.record(op))
        case ops.NormGroups():
            yield attention.norm_values_and_store(queue, op) or norms.norm_groups(queue, op)
        case ops.Scale():
            yield norms.scale(queue, op)
        case ops.SoftCap():
            yield queue.by_value(COMMON, "soft_cap", op.out, queue.with_quantise(op))
        case ops.Clamp():
            yield queue.by_value(COMMON, "clamp_rows", op.out, queue.with_quantise(op))
        case ops.InsertImages():
            yield queue.by_value(COMMON, "insert_images", op.out, queue.with_quantise(op))
        case ops.Gather():
            yield queue.by_value(COMMON, "gather_columns", op.out, queue.with_quantise(op))
        case _:
            assert_never(op)


def _hadamard(queue: OpQueue, op: ops.Hadamard) -> Launch:
    is_fused = len(with_its_quantise([op, *queue.peek(1)])) > 1
    record = queue.fused_record([op, *queue.take(1)]) if is_fused else queue.with_quantise(op)
    return Launch(HADAMARD, "hadamard", (queue.rows(op.out), op.out.width // op.block_width), op.block_width, (record,))


def _gated_norm(queue: OpQueue, op: ops.GatedNorm) -> records.Op:
    return queue.record(op) if op.weight.length % BLOCK_VALUES else queue.with_quantise(op)


def _delta_rule(queue: OpQueue, op: ops.DeltaRule) -> Launch:
    rows, norm = queue.rows(op.out), records.absent()
    values = MAX_DELTA_DIM if rows <= MAX_WHOLE_HEAD_ROWS else 32
    match queue.pending[0] if queue.pending and values == MAX_DELTA_DIM else None:
        case ops.GatedNorm() as after if after.out is op.out and after.weight.length == op.head_dim:
            queue.pending.popleft()
            norm = _gated_norm(queue, after)
    grid = (ceil_div(op.head_dim, values), op.rates.length, min(rows, MAX_RUNS_AT_ONCE))
    return Launch(DELTA_NET, f"delta_rule<{values}>", grid, 4 * values, (queue.record(op), norm))


def _route_and_dispatch(queue: OpQueue, op: ops.Route | ops.Dispatch) -> Launch:
    rows = queue.rows(op.out)
    if isinstance(op, ops.Dispatch):
        fused = (records.absent(), queue.record(op))
    elif rows == 1 and queue.pending and isinstance(queue.pending[0], ops.Dispatch):
        fused = (queue.record(op), queue.record(queue.pending.popleft()))
    else:
        fused = (queue.record(op), records.absent())
    return Launch(ROUTING, "route_and_dispatch", (rows,), THREADS, fused)
