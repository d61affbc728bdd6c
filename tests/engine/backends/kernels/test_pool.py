"""The CPU's threads: when they wait for each other, and what they do meanwhile."""

import ctypes
import threading
import time
from collections import Counter
from contextlib import closing

import numpy as np
import psutil
import pytest

from engine.backends.cpu import abi
from engine.backends.cpu.device import CpuDevice
from engine.backends.cpu.lowering import Order, orders
from engine.backends.records import Kind
from engine.files import ModelFile
from engine.files.blocks import F16, Q4_K, Q8_0
from engine.models.model import Model
from engine.programs import ops
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Rows
from engine.programs.program import Program, Shape
from testkit.models.llama import write_llama
from testkit.workbench import Bench, Weights, chain, run_on

OVERLAPS, WAITS, FOLLOWS = Order
WIDTH, SHAPE = 64, Shape(8, 8)
A, B, C = (Rows(Extent.ROWS, WIDTH) for _ in range(3))
NBYTES = SHAPE.nbytes(A)
APART = {A: 0, B: NBYTES, C: 2 * NBYTES}
MATRIX = Weights().matrix(F16, WIDTH, WIDTH)


def product(x, out, accumulate=False):
    return ops.MatMul(MATRIX, x, None, accumulate, out)


@pytest.mark.parametrize(
    ("first", "second", "offsets", "order"),
    [
        (product(A, B), product(A, C), APART, OVERLAPS),
        (product(A, B), product(B, C), APART, WAITS),
        (product(A, B), product(C, A), APART, WAITS),
        (product(A, C), product(B, C, accumulate=True), APART, WAITS),
        (product(A, B), product(A, C), APART | {C: 2 * NBYTES - 4}, WAITS),
        (product(A, B), ops.SwiGLU(A, C), APART, WAITS),
        (ops.SwiGLU(A, B), ops.SwiGLU(B, C), APART, FOLLOWS),
        (ops.SwiGLU(A, B), ops.SwiGLU(B, C), APART | {C: 4 - NBYTES}, WAITS),
        (ops.SwiGLU(A, B), ops.Select(B, C), APART, WAITS),
    ],
)
def test_an_operation_waits_unless_it_cannot_disturb_the_one_before(first, second, offsets, order):
    assert list(orders(Program(SHAPE, [first, second], offsets, 0))) == [WAITS, order]


def test_a_llama_layer_has_eleven_stages(tmp_path):
    def stages(layers):
        model = Model(ModelFile(write_llama(tmp_path / f"{layers}.gguf", layers=layers, weight_type="Q8_0")))
        return Counter(orders(model.program(Shape(1, 1))))[WAITS]

    assert stages(3) - stages(2) == 11


@pytest.mark.parametrize("block_type", [Q8_0, Q4_K], ids=["Q8_0", "Q4_K"])
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_panels_that_are_taken_together_give_the_bits_that_they_give_alone(block_type, threads):
    weights, step, x = Weights(), Builder(), Rows(Extent.ROWS, 512)
    step.matmul(weights.matrix(block_type, 1170, x.width), x, weights.vector(weights.normal(1170)))
    values = weights.normal(9, x.width)
    with closing(CpuDevice(threads)) as device:
        alone, *together = (
            run_on(device, weights, step.ops, {x: values[:rows]}, chain([0] * rows)) for rows in (9, 1, 2, 3, 4)
        )
    for result in together:
        np.testing.assert_array_equal(result, alone[: len(result)])


@pytest.mark.parametrize("slow_thread", ["caller", "worker"])
def test_the_others_take_all_the_work_that_a_slow_thread_has_not_begun(slow_thread):
    weights, step, x = Weights(), Builder(), Rows(Extent.ROWS, 64)
    blocks = step.input_for(matrix := weights.matrix(Q8_0, 640, 64), x)
    for each in (weights.matrix(Q8_0, 320, 64), matrix):  # They share a stage.
        step.matmul(each, blocks)
    inputs, batch = {x: weights.normal(16, 64)}, chain([0] * 16)

    # A copy of the table of kernels, in which one thread stalls in its first matmul until every other item is done.
    library, run_item = abi.load_library(), ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    table_type = ctypes.c_void_p * 2 * len(Kind)
    table = table_type.from_buffer_copy(table_type.from_address(library.kernels_for(b"portable")))
    count_items = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    matmul_items, matmul = count_items(table[Kind.MATMUL][0]), run_item(table[Kind.MATMUL][1])
    caller, items, finished = threading.get_ident(), {}, []
    is_taken, has_stalled, others_done = threading.Lock(), threading.Event(), threading.Event()

    @count_items
    def noted_items(op, step):
        return items.setdefault(op, matmul_items(op, step))

    @run_item
    def uneven_matmul(op, step, item):
        is_slow = (threading.get_ident() == caller) == (slow_thread == "caller") and is_taken.acquire(blocking=False)
        if is_slow:
            has_stalled.set()
        (others_done if is_slow else has_stalled).wait(30)
        matmul(op, step, item)
        finished.append((is_slow, op, item))
        if len(finished) >= sum(items.values()) - 1:
            others_done.set()

    with closing(CpuDevice(1, "portable")) as device:
        expected = run_on(device, weights, step.ops, inputs, batch)
    table[Kind.MATMUL][:] = [ctypes.cast(each, ctypes.c_void_p) for each in (noted_items, uneven_matmul)]
    library.kernels_for = lambda name: ctypes.addressof(table)
    with closing(CpuDevice(3, "portable", library)) as device:
        np.testing.assert_array_equal(run_on(device, weights, step.ops, inputs, batch), expected)
    assert len(set(finished)) == sum(items.values()) >= 12  # So the slow thread's own share had several.
    assert [is_slow for is_slow, *_ in finished] == [False] * (len(finished) - 1) + [True]


def test_many_more_threads_than_cores_give_the_same_bits_and_then_all_sleep():
    weights, step = Weights(), Builder()
    x = out = Rows(Extent.ROWS, 256)
    matrix, norm = weights.matrix(Q8_0, 256, 256), weights.vector(np.ones(256))
    for _ in range(40):
        out = step.matmul(matrix, step.norm(out, norm, 1e-5))
    inputs, batch = {x: weights.normal(131, 256)}, chain([0] * 131)

    process, results = psutil.Process(), []
    for threads in (1, 24):
        others = {thread.id for thread in process.threads()}
        device = CpuDevice(threads)
        workers = [psutil.Process(thread.id) for thread in process.threads() if thread.id not in others]
        with Bench(device, weights) as bench:
            results += (bench.run(step.ops, inputs, batch) for _ in range(5))
        assert len(workers) == threads - 1
        while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers):
            time.sleep(0.01)
        device.close()
    assert np.isfinite(results[0]).all()
    np.testing.assert_array_equal(results, [results[0]] * len(results))
