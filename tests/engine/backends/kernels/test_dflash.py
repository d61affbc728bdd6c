from dataclasses import replace

import numpy as np
import pytest

from engine.backends.batch import Batch
from engine.files.blocks import F32, Q8_0
from engine.models.drafts.dflash2 import Selector
from engine.models.layers import Linear
from engine.programs.builder import Builder
from engine.programs.dflash_ops import ConvolveBlock, MapTokens
from engine.programs.operands import Extent, Rows
from engine.speculation.model_proposer import output_rows_only
from testkit.workbench import Weights, assert_close, beside_oracle, run_on


def blocks(*lengths, outputs=()):
    batch = Batch(sampling_rows=output_rows_only(outputs))
    for index, length in enumerate(lengths):
        batch.add_sequence([], 5, range(10 * index + 1, 10 * index + 1 + length))
    return batch


@pytest.mark.parametrize(("side", "taps", "group_width"), [(0, 2, 16), (1, 3, 9)])
def test_the_convolution_matches_the_oracle_and_stays_within_a_block(device, side, taps, group_width):
    weights, x = Weights(), Rows(Extent.ROWS, 288)
    deltas, base = Rows(Extent.ROWS, 2 * taps * x.width // group_width), weights.vector(weights.normal(2 * taps * 288))
    op = ConvolveBlock(x, deltas, base, side, taps, group_width, side == 1, replace(x))
    inputs = {rows: weights.normal(8, rows.width) for rows in (x, deltas, op.out)}
    actual, expected = beside_oracle(device, weights, [op], inputs, blocks(3, 1, 4))
    assert_close(actual, expected)
    alone = run_on(device, weights, [op], {rows: values[4:] for rows, values in inputs.items()}, blocks(4))
    np.testing.assert_array_equal(alone, actual[4:])


@pytest.mark.parametrize(("block_type", "count", "rank"), [(Q8_0, 16, 64), (F32, 3, 37), (F32, 32, 8)])
def test_the_selector_matches_the_oracle(device, block_type, count, rank):
    """The second block is cut short, and the third's first row is an output too."""
    weights, step, (logits, state) = Weights(), Builder(), (Rows(Extent.OUTPUTS, width) for width in (50, 16))
    tokens = weights.vector(weights.rng.permutation(70)[:50])
    gate, tables = Linear(weights.matrix(F32, rank, 16)), [weights.matrix(block_type, 70, rank) for _ in range(2)]
    ranked = step.top_k(logits, count)
    Selector(count, gate, *tables)(step, state, step.record(MapTokens(ranked, tokens, replace(ranked))))
    inputs = {logits: weights.normal(6, 50), state: weights.normal(6, 16) / 16}  # So that no softmax saturates.
    actual, expected = beside_oracle(device, weights, step.ops, inputs, blocks(4, 3, 2, outputs=[1, 2, 3, 5, 7, 8]))
    np.testing.assert_array_equal(actual["token"], expected["token"])
    assert_close(actual["probability"], expected["probability"], 2e-5)
    spreads = np.ptp(expected["probability"].reshape(6, count, count), axis=1).max(axis=1)
    # Only a row whose parent is an output too has more than one predecessor.
    assert (spreads > 0.01).tolist() == [False, True, True, False, False, True]
