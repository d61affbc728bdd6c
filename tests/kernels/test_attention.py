import numpy as np
import pytest

from engine.backends.oracle import OracleDevice
from engine.programs.batch import Batch
from engine.programs.builder import Builder
from engine.programs.operands import PAGE_TOKENS, Extent, Rows
from tests.support.devices import is_cuda
from tests.support.workbench import Bench, Weights, assert_close, paged_kv


class Layer:
    """Attention over sequences of numbered tokens. A token's query, key and value are fixed by its number."""

    def __init__(self, heads, kv_heads, head_dim):
        self.kv = paged_kv(kv_heads, head_dim)
        operands = [Rows(Extent.ROWS, count * head_dim) for count in (heads, kv_heads, kv_heads)]
        weights = Weights()
        self.tables = {rows: 1.5 * weights.normal(1000, rows.width) for rows in operands}
        self.queries, self.keys, self.values = self.tables.values()
        self.queries[:] = self.queries.astype(np.float16)  # So that tensor cores see the queries that the oracle does.
        self.step = Builder()
        self.step.attend(*operands, self.kv, head_dim**-0.5)

    def run(self, device, *steps):
        """Each step lists (sequence, tokens) or (sequence, tokens, parents). Returns the rows of all the steps."""
        results, pages, stored = [], {}, {}
        with Bench(device) as bench:
            for step in steps:
                batch = Batch()
                for name, tokens, *parents in step:
                    if name not in pages:
                        pages[name], stored[name] = [], 0
                    pages[name] += bench.pages(self.kv, stored[name] + len(tokens) - PAGE_TOKENS * len(pages[name]))
                    batch.add_sequence(pages[name], stored[name], tokens, *parents)
                    stored[name] += len(tokens)
                inputs = {
                    rows: table[[row.token % len(table) for row in batch.rows]] for rows, table in self.tables.items()
                }
                results.append(bench.run(self.step.ops, inputs, batch))
        return np.concatenate(results)


def tolerance_of(device):
    return 2**-11 if is_cuda(device) else 2e-6  # Tensor cores take the odds in f16.


shapes = pytest.mark.parametrize(
    "shape", [(1, 1, 2), (3, 3, 10), (9, 3, 64), (5, 1, 80), (4, 2, 128), (6, 1, 256), (40, 1, 16)], ids=str
)
TREE = [-1, 0, 0, 1, 2, 2, 5, 3, 6, 0, 8]


@shapes
def test_attention_matches_the_oracle(device, shape):
    layer = Layer(*shape)
    steps = [
        [("a", range(61)), ("b", range(100, 101))],
        [("a", range(61, 131)), ("c", range(200, 264)), ("b", range(101, 104))],
        [("b", [104]), ("c", [264]), ("a", [131])],
    ]
    assert_close(layer.run(device, *steps), layer.run(OracleDevice(), *steps), tolerance_of(device))


@shapes
def test_chunking_and_neighbours_change_no_bit(device, shape):
    layer = Layer(*shape)
    whole = layer.run(device, [("a", range(140))])
    cuts = [0, 1, 2, 5, 63, 64, 65, 70, 139, 140]
    steps = [[("b", [500 + at]), ("a", range(cuts[at], cuts[at + 1]))] for at in range(len(cuts) - 1)]
    neighbours = [cut + at for at, cut in enumerate(cuts[:-1])]
    np.testing.assert_array_equal(np.delete(layer.run(device, *steps), neighbours, axis=0), whole)


@pytest.mark.parametrize("shape", [(3, 3, 10), (9, 3, 64), (6, 1, 256)], ids=str)
@pytest.mark.parametrize("context", [1, 59, 62, 128])
def test_a_tree_node_gets_the_bits_of_its_own_chain(device, shape, context):
    layer, nodes = Layer(*shape), range(300, 300 + len(TREE))
    steps = [[("a", range(context))], [("a", nodes, TREE)]]
    tree = layer.run(device, *steps)
    assert_close(tree, layer.run(OracleDevice(), *steps), tolerance_of(device))
    for node in range(len(TREE)):
        line = [node]
        while TREE[line[0]] >= 0:
            line.insert(0, TREE[line[0]])
        alone = layer.run(device, [("a", [*range(context), *(nodes[index] for index in line)])])
        np.testing.assert_array_equal(tree[context + node], alone[-1])


def test_values_are_rounded_to_the_nearest_f16_and_saturate(device):
    layer = Layer(1, 1, 256)
    exact = np.arange(0, 0x7BFF, 1, np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate([[1e9, -1e9, 65519, 1e-30], ties[:2100], -ties[::17], np.nextafter(ties[::23], 1e9)])
    values = np.resize(values.astype(np.float32), (21, 256))
    layer.values[:21] = values
    stored = layer.run(device, [(token, [token]) for token in range(21)])  # A lone token attends only to itself.
    np.testing.assert_array_equal(stored, values.clip(-65504, 65504).astype(np.float16))


def test_scores_far_apart_neither_overflow_nor_vanish(device):
    layer = Layer(2, 1, 64)
    layer.queries *= 256
    steps = [[("a", range(200))]]
    assert_close(layer.run(device, *steps), layer.run(OracleDevice(), *steps), tolerance=5e-4)


def test_a_deep_context_gives_the_same_bits_to_many_rows_and_to_few(device):
    """Deep enough that CUDA deals its spans out to every split and then starts over."""
    layer = Layer(2, 1, 16)
    with_many = layer.run(device, [("a", range(4400))])
    steps = [[("a", range(250))], [("a", range(250, 270))], [("a", range(270, 4330))], [("a", range(4330, 4399))]]
    steps += [[("a", [4399])]]
    np.testing.assert_array_equal(layer.run(device, *steps), with_many)
    assert_close(with_many, layer.run(OracleDevice(), [("a", range(4400))]), tolerance_of(device))
