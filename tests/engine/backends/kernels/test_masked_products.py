import numpy as np
import pytest

from engine.files.blocks import BF16, F32, IQ2_S, Q4_K, Q6_K, Q8_0
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Rows
from engine.protocol.constraint import mask_of
from engine.speculation.model_proposer import output_rows_only
from testkit.workbench import Weights, assert_close, beside_oracle, chain, run_on

TOKENS = 1101  # More than the CPU's item, and the last panel is not whole.
MASKS = [mask_of(tokens, TOKENS) for tokens in ([*range(230), 700, *range(1000, TOKENS)], range(300, 400, 3))]


def scene(block_type, masks, *, is_masked=True):
    weights, x, step, batch = Weights(), Rows(Extent.OUTPUTS, 256), Builder(), chain([0] * len(masks))
    record = step.masked_matmul if is_masked else step.matmul
    record(weights.matrix(block_type, TOKENS, x.width), x, weights.vector(weights.normal(TOKENS)))
    batch.sampling_rows = [each._replace(mask=masks[each.row]) for each in output_rows_only(range(len(masks)))]
    batch.masks = MASKS
    return weights, step.ops, {x: weights.normal(len(masks), x.width)}, batch


@pytest.mark.parametrize(
    ("block_type", "masks"),
    [
        *((each, [0, 1, 0]) for each in (F32, Q4_K, Q6_K, IQ2_S)),
        (Q8_0, [0]),
        (Q8_0, [1] * 33 + [-1, 0]),
        (BF16, [1] * 9 + [-1]),
    ],
    ids=lambda each: getattr(each, "name", None) or f"{len(each)} rows",
)
def test_a_masked_matmul_matches_the_oracle(device, block_type, masks):
    actual, expected = beside_oracle(device, *scene(block_type, masks))
    is_allowed = np.isfinite(expected)
    assert 0 < is_allowed.mean() < 0.4 and np.isneginf(actual[~is_allowed]).all()
    assert_close(actual[is_allowed], expected[is_allowed], 1e-5)


def test_an_allowed_logit_has_the_bits_of_a_whole_matmul(device):
    masked, whole = (run_on(device, *scene(Q6_K, [0, 1], is_masked=each)) for each in (True, False))
    np.testing.assert_array_equal(masked[np.isfinite(masked)], whole[np.isfinite(masked)])
