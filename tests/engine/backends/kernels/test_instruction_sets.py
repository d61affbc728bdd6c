"""Which instruction set a processor gets, and where they must agree bit for bit."""

import platform
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from engine.backends.cpu import abi
from engine.backends.cpu.device import CpuDevice
from engine.backends.oracle import OracleDevice
from engine.files.blocks import BLOCK_TYPES, Q8_0
from engine.models.experts import RoutedExperts
from engine.programs import ops
from engine.programs.activations import GELU, SILU
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Format, Rows, Stack
from testkit.arm import WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT, ArmDevice
from testkit.models.deepseek import write_deepseek
from testkit.models.qwen import write_qwen
from testkit.reader import logits_of, mean_divergence
from testkit.workbench import Weights, beside_oracle, chain, run_on
from tests.support import deepseek_checks
from tests.support.plain_deepseek import PlainDeepSeek

AVAILABLE = abi.instruction_sets(abi.load_library())
AVX2_FLAGS = {"avx2", "fma", "f16c"}
FLAGS = {  # As Linux names them, fastest first.
    "avx512": {"avx512bw", "avx512dq", "avx512vl", "avx512_vnni", *AVX2_FLAGS},
    "avx_vnni": {"avx_vnni", *AVX2_FLAGS},
    "avx2": AVX2_FLAGS,
    "neon": {"asimddp"},
    "portable": set(),
}
QUANTISED_TYPES = [each for each in BLOCK_TYPES if not each.is_float]
TOKENS = list(range(5, 17))


@pytest.fixture(scope="module", params=["native", pytest.param("qemu", marks=pytest.mark.arm)])
def devices(request):
    """Devices with FMA, as they run beside a card."""
    names = [name for name in AVAILABLE if name != "portable"]
    if len(names) < (2 if request.param == "native" else 1):
        pytest.skip("this processor has too few instruction sets with FMA to compare")
    devices = [CpuDevice(1, name, beside_card=True) for name in names]
    if request.param == "qemu":
        devices.append(ArmDevice(1, beside_card=True))
    yield devices
    for device in devices:
        device.close()


def same_output(devices, weights, step, inputs):
    batch = chain([0] * len(next(iter(inputs.values()))))
    first, *others = (run_on(device, weights, step.ops, inputs, batch) for device in devices)
    assert np.isfinite(first).all() and first.any()
    for device, other in zip(devices[1:], others, strict=True):
        np.testing.assert_array_equal(other.view(np.uint32), first.view(np.uint32), device.description)
    return first


def matmul_agrees(devices, block_type, rows, terms):
    weights, step, x = Weights(), Builder(), Rows(Extent.ROWS, 512)
    step.matmul(weights.matrix(block_type, 40, x.width), x, terms=terms)
    same_output(devices, weights, step, {x: weights.normal(rows, x.width)})


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_a_processor_gets_the_instruction_sets_that_linux_says_it_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = [name for name, needed in FLAGS.items() if needed <= flags]
    assert expected == AVAILABLE, "a compiler that is too old leaves some out: see native/instruction_sets.h"


@pytest.mark.parametrize("block_type", QUANTISED_TYPES, ids=lambda each: each.name)
def test_quantised_matmuls_give_the_same_bits(devices, block_type):
    for rows, terms in [(1, 1), (2, 1), (15, 1), (1, 2), (15, 2)]:
        matmul_agrees(devices, block_type, rows, terms)


@pytest.mark.parametrize("block_type", QUANTISED_TYPES, ids=lambda each: each.name)
def test_quantised_experts_give_the_same_bits(devices, block_type):
    weights, step = Weights(), Builder()
    x, choices = Rows(Extent.ROWS, 512), Rows(Extent.ROWS, 1, Format.CHOICES)
    gate, up, down = (
        Stack(weights.matrix(block_type, 2 * outputs, columns), 2, outputs)
        for outputs, columns in [(256, 512), (256, 512), (32, 256)]
    )
    RoutedExperts(gate, up, down, GELU if block_type is Q8_0 else SILU)(step, x, choices)
    chosen = np.array([[(expert, 0.7)] for expert in (0, 1, 0, 0)], Format.CHOICES.value)
    same_output(devices, weights, step, {x: weights.normal(4, 512), choices: chosen.view(np.float32)})


def test_experts_flush_denormals_and_later_operations_do_not(devices):
    weights, step = Weights(), Builder()
    x, scores = Rows(Extent.ROWS, 64), Rows(Extent.ROWS, 1)
    stack = Stack(weights.matrix(Q8_0, 64, 64), 1, 64, scales=weights.vector([2e-38]))
    choices = step.route(scores, 1)
    sorted_x, plan = step.dispatch(step.input_for(stack.matrix, x), choices, 1)
    step.mix(step.expert_product(stack, sorted_x, plan), choices, plan, None)
    assert not same_output(devices, weights, step, {x: weights.normal(2, 64), scores: [[0], [0]]}).all()

    step = Builder()
    step.matmul(stack.matrix, x, weights.vector(np.full(64, 1e-40)))
    assert same_output(devices, weights, step, {x: np.zeros((1, 64))}).all()


@pytest.mark.arm
@pytest.mark.parametrize(("processor", "name"), [(WITH_DOT_PRODUCT, "neon"), (WITHOUT_DOT_PRODUCT, "portable")])
def test_an_arm_processor_gets_neon_only_if_it_has_the_dot_product(processor, name):
    with closing(ArmDevice(1, processor)) as device:
        assert name in device.description


@pytest.mark.arm
def test_an_older_arm_processor_gives_the_bits_of_the_portable_kernels_here():
    with closing(CpuDevice(1, "portable")) as native, closing(ArmDevice(2, WITHOUT_DOT_PRODUCT)) as arm:
        for block_type in BLOCK_TYPES:
            for rows in (1, 3):
                matmul_agrees([native, arm], block_type, rows, 1)


@pytest.mark.skipif("avx_vnni" not in AVAILABLE, reason="this processor has no AVX-VNNI")
def test_avx_vnni_gives_a_model_the_logits_that_avx2_gives(tmp_path):
    path = write_qwen(tmp_path / "model.gguf", "qwen35moe", weight_type="Q8_0", layers=2)
    np.testing.assert_array_equal(*(logits_of(path, CpuDevice(1, name), TOKENS) for name in ("avx_vnni", "avx2")))


@pytest.mark.arm
def test_neon_gives_a_model_the_oracles_logits_with_the_same_bits_in_any_chunks(tmp_path):
    path = write_qwen(tmp_path / "model.gguf", "qwen35moe", weight_type="Q4_K", layers=2)
    whole = logits_of(path, ArmDevice(1), TOKENS)
    assert mean_divergence(whole, logits_of(path, OracleDevice(), TOKENS)) < 2e-4
    np.testing.assert_array_equal(logits_of(path, ArmDevice(3), TOKENS, 1), whole)


@pytest.mark.arm
def test_neon_computes_deepseeks_operations(tmp_path):
    path, tokens = write_deepseek(tmp_path / "model.gguf"), deepseek_checks.TOKENS
    whole = logits_of(path, ArmDevice(1), tokens)
    np.testing.assert_allclose(whole, PlainDeepSeek(path).logits(tokens), atol=2e-3)
    np.testing.assert_array_equal(deepseek_checks.logits_by_a_winding_road(path, ArmDevice(3)), whole)


@pytest.mark.arm
def test_neon_inserts_and_clamps_an_images_rows():
    weights, batch, (image, x) = Weights(), chain([0] * 3), (Rows(Extent.ROWS, 50) for _ in range(2))
    batch.rows[1] = batch.rows[1]._replace(image_row=0)
    program = [ops.InsertImages(image, x), ops.Clamp(x, -0.5, 1.0, x)]
    inputs = {rows: weights.normal(3, 50) for rows in (image, x)}
    with closing(ArmDevice(1)) as device:
        np.testing.assert_array_equal(*beside_oracle(device, None, program, inputs, batch))
