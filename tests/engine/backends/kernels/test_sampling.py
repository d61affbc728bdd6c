import numpy as np
import pytest

from engine.backends.batch import Batch, Bias, Penalties, SamplingRow, path_to
from engine.backends.cuda.footprint import INPUT_BYTES
from engine.backends.draws import gumbel_noise
from engine.backends.oracle import OracleDevice
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Rows
from engine.protocol.constraint import mask_of
from testkit.devices import REAL_GPU, is_cuda
from testkit.statistics import follows
from testkit.workbench import Bench, Weights, beside_oracle, chain, run_on


def sampling(logits, draws, biases=(), seeds=None, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """One draw at each position, as the arguments of `run_on`."""
    logits = np.broadcast_to(np.asarray(logits, np.float32), (draws, np.shape(logits)[-1]))
    rows, step, batch = Rows(Extent.OUTPUTS, logits.shape[1]), Builder(), chain([0] * draws)
    step.sample(rows)
    batch.biases = [Bias(0, 1e9), *biases]  # The first belongs to no draw.
    batch.sampling_rows = [
        SamplingRow(2**64 - 5 if seeds is None else seeds[row], row, temperature, top_k, top_p, min_p, 1, len(biases))
        for row in range(draws)
    ]
    return None, step.ops, {rows: logits}, batch


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 17, 1003])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 1.7},
        {"top_k": 5},
        {"top_k": 10**6},
        {"top_p": 0.6},
        {"top_p": 0},
        {"min_p": 0.1},
        {"min_p": 1},
        {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.02},
    ],
    ids=str,
)
def test_sampled_tokens_match_the_oracle(device, size, settings):
    biases = [Bias(token, -0.5) for token in range(0, size, 3)]
    case = sampling(2 * Weights().normal(60, size), 60, biases, **settings)
    np.testing.assert_array_equal(*beside_oracle(device, *case))


def long_rows():
    """More tokens than a shortlist holds, so that a floor may lie within it or below it."""
    noise, tokens = Weights().normal(9001), np.arange(9001)
    return [
        4 * noise,
        noise / 8,
        np.round(noise),
        np.zeros(9001),  # Ties overflow the list.
        noise + 5 * (tokens % 1024 < 3),  # Few threads have all the best.
        np.where(tokens % 900, -np.inf, noise),
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 1}, {"top_k": 40}, {"top_k": 1000}, {"top_k": 3000}, {"top_p": 0}, {"top_p": 0.2}, {"top_p": 0.95}]
    + [{"top_k": top_k, "top_p": 0.7} for top_k in (20, 5000)],
    ids=str,
)
def test_tokens_sampled_from_a_long_row_match_the_oracle(device, settings):
    case = sampling(np.tile(long_rows(), (3, 1)), 18, **settings)
    np.testing.assert_array_equal(*beside_oracle(device, *case))


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [1, 8, 2, 4, 1]),
        ({"temperature": 0.5}, [1, 64, 4, 16, 1]),
        ({"top_k": 2}, [0, 8, 0, 4, 0]),
        ({"top_p": 0.8}, [0, 8, 2, 4, 0]),
        ({"min_p": 0.3}, [0, 8, 0, 4, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"biases": [Bias(1, -np.log(4)), Bias(4, -np.inf)]}, [1, 2, 2, 4, 0]),
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_distribution(device, settings, odds):
    draws = 500 if is_cuda(device) and not REAL_GPU else 4000  # Each is a thousand threads to the emulator.
    picks = run_on(device, *sampling(np.log([1, 8, 2, 4, 1]), draws, **settings))
    shares = np.array(odds) / sum(odds)
    spread = np.sqrt(draws * shares * (1 - shares))
    assert (np.abs(np.bincount(picks["token"].ravel(), minlength=5) - draws * shares) <= 4 * spread).all()


def test_rare_tokens_get_their_share_and_successive_positions_are_independent(device):
    draws = 600 if is_cuda(device) and not REAL_GPU else 4000
    odds = np.where(np.arange(1000) % 500, 1.0, 1000)  # Two tokens are likely, and the rest make up a third together.
    picks = run_on(device, *sampling(np.log(odds), draws))["token"].ravel()
    assert follows(np.where(picks % 500, picks // 50, 20), [49, *[50] * 9] * 2 + [2000])
    kinds, shares = np.where(picks % 500, 2, picks // 500), [1000, 1000, 998]
    assert follows(3 * kinds[::2] + kinds[1::2], np.outer(shares, shares).ravel())


def test_the_sampled_token_is_the_one_that_gumbel_noise_predicts(device):
    logits = 2 * Weights().normal(8, 20_000)
    picks = run_on(device, *sampling(logits, 8, seeds=[9] * 8, temperature=0.7))["token"].ravel()
    noisy = [row / 0.7 + gumbel_noise(9, position, range(20_000)) for position, row in enumerate(logits)]
    np.testing.assert_array_equal(picks, np.argmax(noisy, axis=1))


def test_a_sampled_token_depends_on_both_seed_and_position(device):
    first, again, other = (run_on(device, *sampling(np.zeros(1000), 50, seeds=[seed] * 50)) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first == other).sum() <= 1
    assert len(set(first["token"].ravel())) >= 45


@pytest.mark.parametrize("size", [1, 17, 9001])
def test_a_log_probability_is_of_the_logits_as_they_came_and_only_if_asked(device, size):
    logits, biases = 4 * Weights().normal(4, size), [Bias(0, 2)]
    case = masked(sampling(logits, 4, biases, temperature=0.5, top_k=9), [None, [size // 2], [0], None])
    case[-1].sampling_rows[:3] = (draw._replace(wants_logprob=True) for draw in case[-1].sampling_rows[:3])
    picks, expected = (each.ravel() for each in beside_oracle(device, *case))
    np.testing.assert_array_equal(picks["token"], expected["token"])
    shares = np.exp(logits, dtype=float) / np.exp(logits, dtype=float).sum(axis=1, keepdims=True)
    for each in (picks, expected):
        np.testing.assert_allclose(each["logprob"], [*np.log(shares[range(3), each["token"][:3]]), 0], atol=4e-6)


@pytest.mark.parametrize(("repeat", "presence", "frequency"), [(1.7, 0, 0), (1, 1.5, 0), (0.6, -0.5, 0.25)])
def test_each_node_of_a_tree_is_penalised_for_its_own_path(device, repeat, presence, frequency):
    rng, size = np.random.default_rng(0), 203
    prompt, output = rng.integers(0, size, 40).tolist(), rng.integers(0, 90, 1100).tolist()
    output[-70:] = rng.integers(0, size, 70).tolist()
    parents = [-1, 0, 0, 1, 2, *range(4, 68)]  # Its deepest paths are longer than the repeat penalty's window.
    tokens, nodes = [output[-1], *rng.integers(0, size, len(parents) - 1).tolist()], [0, 1, 2, 3, 4, 30, 66, 67, 68]
    logits, expected = 3 * Weights().normal(size), []
    for node in nodes:
        drafted = [tokens[each] for each in path_to(node, parents)[1:]]
        row, uses = logits.astype(float), np.bincount(output + drafted, minlength=size)
        for token in set((prompt + output + drafted)[-64:]):
            row[token] = row[token] / repeat if row[token] > 0 else row[token] * repeat
        expected.append(row - presence * (uses > 0) - frequency * uses + 2 * (np.arange(size) == output[-1]))

    step, rows, batch = Builder(), Rows(Extent.OUTPUTS, size), Batch(biases=[Bias(output[-1], 2)])
    step.sample(rows)
    batch.add_sequence([], 5000, [1, 2])  # Another sequence's rows and penalties come first.
    batch.add_sequence([], 1139, tokens, parents)
    batch.sampling_rows = [SamplingRow(0, 2 + node, 0, 0, 1, 0, 0, 1, penalties=1) for node in nodes]
    for each in (device, OracleDevice()):
        with Bench(each) as bench:
            own = Penalties(repeat, presence, frequency, 1140, output[-64:], 10, 1090, bench.history(output[:1090]))
            batch.penalties = [Penalties(9, 9, 9, 5002, [1, 2, 3], 3), own]
            picks = bench.run(step.ops, {rows: np.tile(logits, (len(nodes), 1))}, batch)["token"].ravel()
            assert picks.tolist() == np.argmax(expected, axis=1).tolist()
            if each is device:  # A kernel leaves every penalised logit in its scratch.
                np.testing.assert_allclose(bench.read(step.ops[-1].work).reshape(-1, size), expected, atol=1e-5)


def test_greedy_sampling_takes_the_first_of_equal_logits(device):
    assert run_on(device, *sampling([0, 3, 1] * 11, 1, temperature=0))["token"].item() == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(device, value, temperature):
    case = sampling([[value] * 21, [0, value, 1] * 7], 2, temperature=temperature, top_k=3, top_p=0.5)
    assert all(0 <= pick < 21 for pick in run_on(device, *case)["token"].ravel())


def masked(case, allowed):
    """The case with a set of tokens, or None, for each draw. The masks lie in the reverse order."""
    _, _, inputs, batch = case
    [rows] = inputs
    batch.masks = [mask_of(tokens or (), rows.width) for tokens in reversed(allowed)]
    for row, tokens in enumerate(allowed):
        batch.sampling_rows[row] = batch.sampling_rows[row]._replace(mask=len(allowed) - 1 - row if tokens else -1)
    return case


@pytest.mark.parametrize("size", [17, 64, 1003])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 2, "top_p": 0.9, "min_p": 0.1}], ids=str)
@pytest.mark.parametrize("biases", [[], [Bias(5, 50)]], ids=["plain", "biased"])
def test_each_row_is_masked_before_the_filters(device, size, settings, biases):
    rng = np.random.default_rng(size)
    allowed = [None, [size - 1], *(rng.choice(size, count).tolist() for count in range(1, 19))]
    case = masked(sampling(2 * Weights().normal(20, size), 20, biases, **settings), allowed)
    picks, expected = beside_oracle(device, *case)
    np.testing.assert_array_equal(picks, expected)
    assert all(pick in tokens for pick, tokens in zip(picks["token"].ravel()[1:], allowed[1:], strict=True))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_holds_whatever_the_logits(device, value, temperature):
    case = sampling([[value] * 21, [0, value, 1] * 7], 2, temperature=temperature, top_k=3, top_p=0.5)
    assert {*run_on(device, *masked(case, [[4, 19]] * 2))["token"].ravel()} <= {4, 19}


def test_more_masks_than_a_card_has_room_for(device):
    *_, batch = case = masked(sampling(np.zeros(1024), 2, temperature=0), [[7], [900]])
    unused = INPUT_BYTES // batch.masks[0].nbytes
    batch.masks = [mask_of([0], 1024)] * unused + batch.masks
    batch.sampling_rows = [draw._replace(mask=unused + draw.mask) for draw in batch.sampling_rows]
    assert run_on(device, *case)["token"].ravel().tolist() == [7, 900]
