"""Converts a kernel's results to the oracle's layout, and measures how far they are from the oracle's.

The tolerances are far above any card's rounding error, and far below the effect of a wrong index, term or constant.
Each is relative to the largest expected value, or to 1 if that is larger, since the inputs are about that size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.files.blocks import BF16, F16
from engine.programs import ops
from engine.programs.deepseek_ops import AttendVectors
from engine.programs.operands import Format, Rows

Array = NDArray[Any]

FLOAT_TOLERANCE = 2e-5
HALF_WEIGHTS_TOLERANCE = 2e-4  # Tensor cores may get only 16 bits of x, and they truncate their sums.
F16_TOLERANCE = 4e-3  # A result in f16 may round either way, which moves it by up to 1e-3.
ATTENTION_TOLERANCE = 3e-3  # Tensor cores take queries and probabilities in f16.


def tolerance_of(operations: Sequence[ops.Op]) -> float:
    """Return the relative error that is allowed in the results of a launch that runs these operations."""
    if any(isinstance(op, ops.Attend | AttendVectors) for op in operations):
        return ATTENTION_TOLERANCE
    has_half_weights = any(isinstance(op, ops.MatMul) and op.weight.type in (F16, BF16) for op in operations)
    return HALF_WEIGHTS_TOLERANCE if has_half_weights else FLOAT_TOLERANCE


def in_oracle_order(raw: NDArray[np.uint8], rows: Rows, count: int, plan: Array | None) -> Array:
    """Convert the card's bytes for a scratch tensor of `count` rows to [count, values], in the oracle's order.

    `plan` is given if the card's rows are sorted by expert. It is the table of that order (see kernels/plan.cuh), and
    the sorting is undone.
    """
    values: Array = raw.view(rows.format.value)
    if plan is None:
        if rows.format is Format.BLOCKS:
            values = values.reshape(-1, count, rows.terms).transpose(1, 2, 0)
        return values.reshape(count, -1)
    values = values.reshape(len(plan), -1).copy()
    if rows.format is Format.BLOCKS:
        for tile in plan[plan["count"] > 0]:
            members = values[tile["first"] : tile["first"] + tile["count"]]
            members[:] = members.reshape(values.shape[1], len(members)).T.copy()
    return values.take(plan["place"], axis=0, mode="clip").reshape(count, -1)


def error_of(actual: Array, expected: Array, rows: Rows, tolerance: float) -> float:
    """Return the error of `actual`, a scratch tensor in the format of `rows`, scaled so that up to 1 passes.

    `tolerance` is relative to the largest expected magnitude, or to 1 if that is larger. A NaN in `actual` gives NaN,
    and a token or expert that differs from the expected one gives infinity.
    """
    if rows.format is Format.F32:
        compared = ~(np.isneginf(actual) & np.isneginf(expected))  # Masked logits are -inf in both.
        return float_error(np.where(compared, actual, 0), np.where(compared, expected, 0), tolerance)
    if rows.format is Format.F16:
        return float_error(actual.astype(np.float32), expected.astype(np.float32), F16_TOLERANCE)
    if rows.format is Format.INDICES:
        return 0 if (actual == expected).all() else np.inf
    if rows.format is Format.BLOCKS:
        return _block_error(actual, expected, rows.terms, tolerance)
    index, value = expected.dtype.names or ("", "")
    return (
        float_error(actual[value], expected[value], tolerance) if (actual[index] == expected[index]).all() else np.inf
    )


def float_error(actual: Array, expected: Array, tolerance: float) -> float:
    """Return the largest difference between two float arrays, scaled so that up to 1 passes.

    It is divided by `tolerance` times the largest expected magnitude, or by `tolerance` if that magnitude is under 1.
    """
    return float(np.abs(actual - expected).max() / (tolerance * max(np.abs(expected).max(), 1)))


def _block_error(actual: Array, expected: Array, terms: int, tolerance: float) -> float:
    """Return the error between two arrays of int8 activation blocks, scaled by the tolerance so that up to 1 passes.

    `terms` is the number of int8 codes for each value. A value near a rounding boundary may round either way, so a few
    codes, but only a few, may be off by one. Wrong stored sums of the codes give infinity.
    """

    def by_term(values: Array) -> Array:
        return values.reshape(len(values), terms, -1, values.shape[-1])

    def decoded(blocks: Array) -> Array:
        values: Array = by_term(blocks["values"] * blocks["scale"][..., None].astype(np.float64)).sum(axis=1)
        return values

    half_sums = actual["values"].reshape(*actual.shape, 2, -1).sum(axis=-1)
    if (half_sums != actual["half_sums"]).any():
        return np.inf
    values, steps = decoded(expected), by_term(expected["scale"][..., None])[:, -1]
    differences, allowed = np.abs(decoded(actual) - values), tolerance * max(np.abs(values).max(), 1)
    errors = [
        (differences - steps).max() / allowed,
        (differences.sum() - 4 * steps.max()) / differences.size / allowed,
        np.abs(actual["scale"] - expected["scale"]).max() * 127 / allowed,
        float_error(actual["scaled_sum"], actual["scale"] * half_sums.sum(axis=-1), FLOAT_TOLERANCE),
    ]
    return float(np.max(errors))
