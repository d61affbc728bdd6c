"""Whichever tile a card turns out to be fastest with, its results are the same."""

from unittest.mock import patch

import numpy as np
import pytest

from engine.backends.cuda.modules import OTHER_TILINGS
from engine.backends.cuda.tiles import candidates
from engine.files.blocks import Q4_0
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Rows
from tests.support.devices import cuda_device
from tests.support.tiles import tiled_as
from tests.support.workbench import Weights, chain, run_on


@pytest.fixture(scope="module")
def card():
    device = cuda_device(graphs=False)
    yield device
    device.close()


@pytest.mark.parametrize("block_type", [*OTHER_TILINGS, Q4_0], ids=lambda block_type: block_type.name)
@pytest.mark.parametrize("rows", [1, 2, 13, 21, 61, 71])
def test_every_cuda_tile_gives_the_same_bits(card, block_type, rows):
    weights, x, step = Weights(), Rows(Extent.ROWS, 11 * 256), Builder()  # Stretches of unequal lengths.
    matrices = [weights.matrix(block_type, width, x.width) for width in (5, 133)]
    for matrix in matrices:
        step.product(matrix, x, weights.vector(weights.normal(matrix.rows)))
    case, results = (weights, step.ops, {x: weights.normal(rows, x.width)}, chain([0] * rows)), []
    for tile in candidates(block_type, rows):
        with tiled_as(card, tile, matrices, rows), patch.object(card, "_launch", wraps=card._launch) as launch:
            results.append(run_on(card, *case))
        assert launch.call_args.args[0].kernel == tile.kernel
    usual, *others = results
    assert others and np.isfinite(usual).all()
    for other in others:
        np.testing.assert_array_equal(other, usual)
