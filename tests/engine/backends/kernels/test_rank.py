import numpy as np
import pytest

from engine.programs import ops
from engine.programs.operands import Extent, Format, Rows
from engine.speculation.model_proposer import output_rows_only
from testkit.workbench import Weights, beside_oracle, chain, run_on


def scene(logits):
    rows, batch = Rows(Extent.OUTPUTS, logits.shape[1]), chain([0] * len(logits))
    batch.sampling_rows = output_rows_only(range(len(logits)))
    return None, [ops.TopK(rows, Rows(Extent.OUTPUTS, 8, Format.TOP_K))], {rows: logits}, batch


@pytest.mark.parametrize("size", [8, 37, 1025, 9001])
def test_ranks_match_the_oracle(device, size):
    logits = 3 * Weights().normal(3, size)
    logits[1] = np.rint(logits[1] / 4)  # Many ties.
    logits[2, ::1024] += 30  # Several of the best fall to one thread.
    actual, expected = beside_oracle(device, *scene(logits))
    np.testing.assert_array_equal(actual["token"], expected["token"])
    np.testing.assert_allclose(actual["probability"], expected["probability"], rtol=1e-4, atol=1e-30)


def test_masked_logits_add_nothing_to_the_probabilities(device):
    logits = Weights().normal(1, 1000)
    logits[:, :300] = logits[:, 500:900] = -np.inf
    actual, expected = beside_oracle(device, *scene(logits))
    np.testing.assert_array_equal(actual["token"], expected["token"])
    np.testing.assert_allclose(actual["probability"], expected["probability"], rtol=1e-4)


def test_logits_that_are_not_numbers_name_no_token_outside_the_vocabulary(device):
    ranked = run_on(device, *scene(np.array([[np.nan] * 40, [-np.inf] * 39 + [1]])))
    assert ((ranked["token"] >= 0) & (ranked["token"] < 40)).all()
    assert (ranked["probability"] > 0).sum(axis=1).tolist() == [0, 1]
