"""Runs of operations that a backend may do in one kernel."""

import numpy as np
import pytest

from engine.programs import ops
from engine.programs.batch import Batch
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Format, Rows
from tests.support.workbench import Bench, Weights, chain, paged_kv, run_on


def quantised(rows, terms=1):
    return ops.Quantise(rows, Rows(Extent.ROWS, rows.width, Format.BLOCKS, terms))


@pytest.mark.parametrize("terms", [1, 2])
@pytest.mark.parametrize("producer", ["norm", "gate"])
def test_quantising_at_once_is_quantising_afterwards(device, producer, terms):
    weights = Weights()
    x, out = Rows(Extent.ROWS, 608), Rows(Extent.ROWS, 608)
    op = ops.Norm(x, weights.vector(weights.normal(608)), 1e-5, out) if producer == "norm" else ops.Gate(x, out)
    inputs, batch = {x: weights.normal(5, 608), out: weights.normal(5, 608)}, chain([0] * 5)
    afterwards = run_on(
        device, None, [quantised(out, terms)], {out: run_on(device, weights, [op], inputs, batch)}, batch
    )
    np.testing.assert_array_equal(run_on(device, weights, [op, quantised(out, terms)], inputs, batch), afterwards)


@pytest.mark.parametrize("rows", [3, 130])
@pytest.mark.parametrize(("head_dim", "turning"), [(8, 8), (48, 6)])
def test_rope_store_attention_and_quantising_together_are_each_in_turn(device, rows, head_dim, turning):
    weights, kv, step = Weights(), paged_kv(2, head_dim), Builder()
    angles, queries, keys, values = (Rows(Extent.ROWS, width) for width in (turning, 4 * head_dim, *[2 * head_dim] * 2))
    inputs = {operand: weights.normal(rows, operand.width) for operand in (angles, queries, keys, values)}
    step.rotate(queries, angles, head_dim)
    step.rotate(keys, angles, head_dim)
    step.store(keys, values, kv)
    mixed = step.attend(queries, kv, 0.2)
    rotate_queries, rotate_keys, store, attend = step.ops

    with Bench(device) as bench:
        batch = Batch()
        batch.add_sequence(bench.pages(kv, rows), 0, [0] * rows)

        def run(*program):
            used = {operand for op in program for operand in ops.scratch_of(op)}
            return bench.run(program, {operand: inputs[operand] for operand in used & inputs.keys()}, batch)

        together = run(*step.ops, quantised(mixed))
        inputs[queries], inputs[keys] = run(rotate_queries), run(rotate_keys)
        inputs[mixed] = run(store, attend)
        np.testing.assert_array_equal(together, run(quantised(mixed)))
