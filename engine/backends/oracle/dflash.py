"""Runs the operations of engine/programs/dflash_ops.py in NumPy."""

from typing import TYPE_CHECKING, assert_never

import numpy as np

from engine.programs import dflash_ops as ops

if TYPE_CHECKING:
    from engine.backends.oracle.device import OracleStep


def run(step: "OracleStep", op: ops.DFlashOp) -> None:
    out = step.scratch(op.out)
    match op:
        case ops.ConvolveBlock():
            _convolve_block(step, op)
        case ops.MapTokens():
            out[:] = step.scratch(op.candidates)
            out["token"] = step.vector(op.table)[out["token"]]
        case ops.EmbedCandidates():
            for output in range(len(out)):
                out[output] = step.matrix(op.table, _tokens(step, op, output)).ravel()
        case ops.ScorePairs():
            _score_pairs(step, op)
        case _:
            assert_never(op)


def _convolve_block(step: "OracleStep", op: ops.ConvolveBlock) -> None:
    x, out = step.values(op.x), step.scratch(op.out)
    deltas = step.values(op.deltas).reshape(len(x), 2, op.taps, -1).repeat(op.group_width, axis=-1)
    weights = (step.vector(op.base).reshape(2, op.taps, -1) + deltas)[:, op.side]
    for row in range(len(x)):
        path = [row]
        while len(path) < op.taps and (parent := step.batch.rows[path[-1]].parent) >= 0:
            path.append(parent)
        y = (weights[row, : len(path)] * x[path]).sum(axis=0)
        out[row] = out[row] + y if op.accumulate else y


def _tokens(step: "OracleStep", op: ops.EmbedCandidates, output: int) -> list[int]:
    candidates: list[list[int]] = step.scratch(op.candidates)["token"].tolist()
    if not op.of_parent:
        return candidates[output]
    rows, outputs = step.batch.rows, step.batch.sampling_rows
    row = rows[outputs[output].row]
    if output and outputs[output - 1].row == row.parent:
        return candidates[output - 1]
    return [(rows[row.parent] if row.parent >= 0 else row).token] * op.candidates.width


def _score_pairs(step: "OracleStep", op: ops.ScorePairs) -> None:
    candidates, count = step.scratch(op.candidates), op.candidates.width
    before, after = (step.values(each).reshape(len(candidates), count, -1) for each in (op.predecessors, op.successors))
    with np.errstate(divide="ignore"):
        scores = np.log(candidates["probability"], dtype=float)[:, None]
    scores = scores + np.einsum("oar,or,otr->oat", before, step.values(op.gate), after)
    exps = np.exp(scores - scores.max(axis=-1, keepdims=True))
    out = step.scratch(op.out).reshape(exps.shape)
    out["token"], out["probability"] = candidates["token"][:, None], exps / exps.sum(axis=-1, keepdims=True)
