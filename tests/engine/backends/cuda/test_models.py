"""Whole models through the real launch, graph and ledger code."""

from itertools import pairwise

import numpy as np
import pytest

from engine.backends.batch import BIAS, Bias, SamplingRow
from engine.backends.cuda.footprint import INPUT_BYTES
from engine.backends.cuda.launches import launches_of
from engine.backends.oracle import OracleDevice
from engine.files import ModelFile
from engine.loading.startup import WARM_UP_ROWS
from engine.models.model import Model
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Rows
from engine.programs.program import Shape, bucket
from testkit.devices import cuda_device
from testkit.models.llama import VOCAB_SIZE, write_llama
from testkit.reader import Reader, logits_of, mean_divergence
from testkit.workbench import chain, run_on

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 150).tolist()


@pytest.fixture(scope="module", params=["F16", "Q8_0", "Q4_K"])
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return write_llama(folder / "model.gguf", width=256, ffn=256, weight_type=request.param, biases=True)


@pytest.fixture(scope="module")
def whole(path):
    return logits_of(path, cuda_device(), TOKENS)


@pytest.mark.emulator
def test_logits_match_the_oracle(path, whole):
    assert mean_divergence(whole, logits_of(path, OracleDevice(), TOKENS)) < 2e-4


@pytest.mark.emulator
def test_logits_are_the_same_bits_however_a_row_is_reached(path, whole):
    cuts = np.cumsum([0, 1, 2, 3, 8, 13, 29, 1, 60, 33])  # A step for each product kernel, and across a page's end.
    with Reader(path, cuda_device()) as reader:
        chunks = [reader.step(("", TOKENS[start:end])) for start, end in pairwise(cuts)]
        among_others = reader.step(("other", TOKENS[:9]), ("this", TOKENS[:62]), ("third", [5]))[9:71]
        tree = [TOKENS[62], 1, TOKENS[63], 2, TOKENS[64], TOKENS[65]]
        as_nodes = reader.step(("third", [6]), ("this", tree, [-1, 0, 0, 1, 2, 4]))[[1, 3, 5, 6]]
    np.testing.assert_array_equal(np.concatenate(chunks), whole)
    np.testing.assert_array_equal(np.concatenate([among_others, as_nodes]), whole[:66])


@pytest.mark.emulator
def test_a_graph_does_what_its_launches_do(path, whole):
    np.testing.assert_array_equal(logits_of(path, cuda_device(graphs=False), TOKENS[:20], chunk=7), whole[:20])


@pytest.mark.emulator
def test_parking_returns_memory_to_the_driver_and_graphs_stay_right(path, whole):
    device = cuda_device()
    with Reader(path, device) as reader:
        rows = [reader.step(("", TOKENS[:1]))]
        for position in range(1, 4):
            before, free_bytes = reader.runner.bindings().weights[1].address, device.capacity().free_bytes
            reader.pool.release_weights()
            assert device.capacity().free_bytes - free_bytes == reader.pool.weight_bytes
            squatters = reader.pool.pages.take(position * 4 * reader.pool.pages.pages_per_slab)
            reader.runner.allocate()  # So that the weights come back somewhere else.
            reader.runner.load()
            assert reader.runner.bindings().weights[1].address != before
            reader.pool.pages.release(squatters)
            rows.append(reader.step(("", TOKENS[position : position + 1])))
    np.testing.assert_array_equal(np.concatenate(rows), whole[:4])


@pytest.mark.slow
def test_warming_up_reaches_every_kernel_that_any_step_can(path):
    model = Model(ModelFile(path))

    def kernels(shapes):
        return {launch.kernel for shape in shapes for launch in launches_of(model.program(shape))}

    buckets = sorted({bucket(rows) for rows in range(600)})
    every_shape = [Shape(rows, outputs) for rows in buckets[1:] for outputs in buckets if outputs <= rows]
    assert kernels(Shape(rows, rows) for rows in WARM_UP_ROWS) == kernels(every_shape)


def test_a_layer_is_seven_launches(tmp_path):
    models = [write_llama(tmp_path / f"{layers}.gguf", layers=layers, weight_type="Q8_0") for layers in (1, 2)]
    one, two = (launches_of(Model(ModelFile(model)).program(Shape(1, 1))) for model in models)
    assert len(two) - len(one) == 7


@pytest.mark.emulator
def test_inputs_that_overflow_their_lease_are_read_from_the_host():
    size = INPUT_BYTES // BIAS.itemsize + 1000
    logits, step, batch = Rows(Extent.OUTPUTS, size), Builder(), chain([0])
    step.sample(logits)
    batch.biases = [Bias(token, -abs(token - size + 7)) for token in range(size)]
    batch.sampling_rows = [SamplingRow(0, 0, 0, 0, 1, 0, 0, size)]
    assert run_on(cuda_device(), None, step.ops, {logits: np.zeros(size)}, batch)["token"].item() == size - 7
