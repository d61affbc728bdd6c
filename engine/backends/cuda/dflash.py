"""Builds the kernel module and launches for the operations of engine/programs/dflash_ops.py."""

from typing import assert_never

from engine.backends.cuda.launch import THREADS, Launch, OpQueue
from engine.backends.cuda.module import Module
from engine.backends.cuda.modules import embedding_module
from engine.programs import dflash_ops as ops

DFLASH = Module("dflash", ("dflash.cu",), dict.fromkeys(("convolve_block", "map_tokens", "score_pairs"), 0))


def launch(queue: OpQueue, op: ops.DFlashOp) -> Launch:
    """Return the launch for `op`, taking from the queue a following Quantise if it can fuse that."""
    match op:
        case ops.ConvolveBlock():
            return queue.by_value(DFLASH, "convolve_block", op.out, queue.with_quantise(op))
        case ops.MapTokens():
            return queue.by_value(DFLASH, "map_tokens", op.out, queue.record(op))
        case ops.EmbedCandidates():
            module, kernel = embedding_module(op.table.type), f"embed<{op.table.type.name}>"
        case ops.ScorePairs():
            module, kernel = DFLASH, "score_pairs"
        case _:
            assert_never(op)
    return Launch(module, kernel, (queue.rows(op.out), op.candidates.width), THREADS, (queue.record(op),))
