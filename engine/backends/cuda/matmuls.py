"""Builds the launches for matmuls, including those of experts."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from engine.backends import records
from engine.backends.cuda.launch import THREADS, WARP, Launch, OpQueue
from engine.backends.cuda.matmul_groups import MAX_THIN_MATMULS, MAX_WIDE_MATMULS, MatMulGroup, deferred_norm
from engine.backends.cuda.modules import PIPELINED_WARPS, experts_module, masked_matmul_module, plain_matmuls_module
from engine.backends.cuda.tiles import FEW_ROWS, Task, Tile, is_thin, plain_kernel
from engine.programs import ops
from engine.programs.operands import BLOCK_VALUES, PANEL_ROWS
from engine.programs.program import Program
from engine.units import ceil_div

MAX_PLAIN_MATMULS = 3
THIN_BLOCK_ROWS, THIN_BLOCK_OUTPUTS = 4, 8
EXPERT_TILE_ROWS = 16
MASKED_BLOCK_ROWS, MASKED_FLOAT_BLOCK_ROWS = 16, 8
# Enough for two groups of matmuls, and the operations fused after each.
LOOK_AHEAD_OPS = 2 * (MAX_WIDE_MATMULS + MAX_THIN_MATMULS + 2)


def norm_workspace_bytes(program: Program) -> int:
    """Return the bytes for the partial sums of squares of an RMSNorm that is fused into the matmuls around it.

    This is enough for the program's widest norm, whether or not any is fused.
    """
    widest = max((op.x.width for op in program.ops if isinstance(op, ops.Norm)), default=0)
    return min(max(program.shape.rows, program.shape.outputs), FEW_ROWS) * (widest // BLOCK_VALUES) * 4


def matmuls(queue: OpQueue, first: ops.MatMul) -> Iterator[Launch]:
    """Yield the launches for `first` and the next matmuls that share its input, taking what they run from the queue.

    If an RMSNorm of the result can be fused into the matmuls before and after it, this also yields the launch of those
    after it.
    """
    queue.pending.appendleft(first)
    upcoming = queue.peek(LOOK_AHEAD_OPS)
    group = MatMulGroup.at_start_of(upcoming, queue)
    if not group.wide or not queue.choices.tile_for(group.task).tiling:
        yield from _plain(queue, group)
    elif deferred := deferred_norm(group, upcoming[len(group.matmuls) :], queue):
        norm_ops, reader = deferred
        yield _pipelined(queue, group, norm_after=norm_ops)
        yield _pipelined(queue, reader, norm_before=norm_ops)
    else:
        yield _pipelined(queue, group)


def with_tile(launch: Launch, tile: Tile, rows: int) -> Launch:
    """Return a copy of a fused matmul's launch that uses the kernel of `tile`, with a grid for `rows` rows of input."""
    task, tiling = launch.task, tile.tiling
    assert task and tiling and tile.module
    grid = (ceil_div(rows, tiling.rows), _blocks_across(task, tiling.rows, tiling.panels))
    return launch._replace(module=tile.module, kernel=tile.name, grid=grid)


def _blocks_across(task: Task, block_rows: int, panels: int) -> int:
    """Return a fused matmul's grid size along y: the thread blocks that cover the outputs of all the task's matrices.

    A block takes `block_rows` rows of input, and `panels` panels of 32 outputs. Rows go along x, so that blocks which
    read the same weights run together and share them through the cache.
    """
    if task.epilogue == "gate":
        return ceil_div(task.wide[0].outputs, panels // 2 * PANEL_ROWS)
    thin = sum(ceil_div(each.outputs, THIN_BLOCK_OUTPUTS) for each in task.thin) * block_rows // THIN_BLOCK_ROWS
    return thin + sum(ceil_div(each.outputs, panels * PANEL_ROWS) for each in task.wide)


def _pipelined(
    queue: OpQueue, group: MatMulGroup, norm_before: Sequence[ops.Op] = (), norm_after: Sequence[ops.Op] = ()
) -> Launch:
    task, swiglu, convolution = group.task, records.absent(), records.absent()
    if task.epilogue == "gate":
        swiglu = queue.fused_record(group.epilogue, writers=group.matmuls)
    elif task.epilogue:
        convolution = queue.fused_record(group.epilogue)
    norms = [queue.fused_record(each) if each else records.absent() for each in (norm_before, norm_after)]
    for norm in filter(lambda norm: norm.out_width, norms):
        norm.other = records.Operand(records.SCRATCH_LEASE, queue.program.scratch_bytes)
    wide, thin = _padded(queue, group.wide, MAX_WIDE_MATMULS), _padded(queue, group.thin, MAX_THIN_MATMULS)
    sources = queue.take(len(group.matmuls) + len(group.epilogue) + len(norm_after))
    tile = queue.choices.tile_for(task)
    assert tile.module
    arguments = (*wide, *thin, *norms, swiglu, convolution)
    launch = Launch(tile.module, tile.name, (), PIPELINED_WARPS * WARP, arguments, task, sources, tuple(norm_before))
    return with_tile(launch, tile, group.rows)


def _plain(queue: OpQueue, group: MatMulGroup) -> Iterator[Launch]:
    """Yield launches of the unfused matmul kernels for a group, and take its matmuls from the queue.

    Up to three consecutive matmuls of one type share a launch. A SwiGLU or convolution after them stays in the queue.
    """
    for (block_type, thin), alike in groupby(group.matmuls, lambda op: (op.weight.type, is_thin(op.weight))):
        kernel, left = plain_kernel(block_type, group.rows, thin=thin), list(alike)
        room = MAX_THIN_MATMULS if thin else MAX_PLAIN_MATMULS
        for shared in (left[start : start + room] for start in range(0, len(left), room)):
            grid = (ceil_div(group.rows, kernel.rows), sum(ceil_div(op.weight.rows, kernel.outputs) for op in shared))
            module, arguments = plain_matmuls_module(block_type), _padded(queue, shared, room)
            yield Launch(module, kernel.name, grid, kernel.threads, arguments, sources=queue.take(len(shared)))


def _padded(queue: OpQueue, matmuls: Sequence[ops.MatMul], count: int) -> tuple[records.Op, ...]:
    return *map(queue.record, matmuls), *[records.absent()] * (count - len(matmuls))


def masked_matmul(queue: OpQueue, op: ops.MaskedMatMul) -> Launch:
    block_type = op.weight.type
    block_rows = MASKED_FLOAT_BLOCK_ROWS if block_type.is_float else MASKED_BLOCK_ROWS
    grid = (ceil_div(queue.rows(op.x), block_rows), ceil_div(op.weight.rows, PANEL_ROWS))
    kernel = f"product_masked<{block_type.name}>"
    return Launch(masked_matmul_module(block_type), kernel, grid, THREADS, (queue.record(op),))


def expert_matmul(queue: OpQueue, op: ops.ExpertProduct) -> Launch:
    """Return the launch that multiplies rows, already copied and sorted by expert, by their experts' matrices."""
    block_type, record = op.weight.type, queue.record(op)
    tile_rows, choices = min(queue.rows(op.x), EXPERT_TILE_ROWS), queue.rows(op.x) * op.plan.width
    octets = 1 if block_type.is_float else ceil_div(tile_rows, 8)
    stretches = next((count for count in (8, 4, 2) if op.weight.columns >= 256 * count), 1)
    grid = (
        ceil_div(tile_rows, 8 * octets),
        ceil_div(record.out_width // PANEL_ROWS * stretches * WARP, THREADS),
        min(choices, choices // EXPERT_TILE_ROWS + op.experts),
    )
    kernel = f"expert_product<{block_type.name}, {octets}>"
    return Launch(experts_module(block_type), kernel, grid, THREADS, (record,))
