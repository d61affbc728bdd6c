"""Weights reach an emulated card from several threads. Its copies run late, so a buffer that is reused early shows."""

import threading

import numpy as np
import pytest

from engine.errors import DeviceLost
from engine.files.blocks import F32, Q4_K
from engine.units import MIB
from testkit import emulator
from testkit.devices import require_emulator
from testkit.models.llama import write_llama
from testkit.reader import Reader
from testkit.workbench import Bench, Weights

pytestmark = pytest.mark.emulator


THREADS = 4


@pytest.fixture
def machine():
    require_emulator()
    with emulator.fresh() as machine:
        yield machine


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("models") / "deep.gguf", layers=12, width=256, weight_type="Q8_0")


def open_card(threads):
    from engine.backends.cuda.device import CudaDevice

    return CudaDevice(threads=threads)


def weights_on_card(reader):
    groups = reader.model.weight_groups
    return [
        reader.pool.weights[index].buffer.read(weight.offset, weight.nbytes).tobytes()
        for index, group in enumerate(groups)
        for weight in group.weights
    ]


def before_interleaving(device, action):
    interleave = device._interleave
    device._interleave = lambda *arguments: (action(), interleave(*arguments))


@pytest.fixture
def expected(machine, path):
    with Reader(path, open_card(threads=1)) as reader:
        return weights_on_card(reader)


def test_four_threads_fill_their_buffers_at_once_and_upload_the_same_bytes(path, expected):
    device, together, arrived = open_card(THREADS), threading.Barrier(THREADS, timeout=20), set()

    def meet_once():
        if threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            together.wait()

    before_interleaving(device, meet_once)
    with Reader(path, device) as reader:
        assert len(arrived) == THREADS and weights_on_card(reader) == expected


def test_pinned_memory_is_bounded_however_many_cores_there_are(machine, path):
    with Reader(path, open_card(threads=128)):
        assert machine.counts.pinned_bytes == 72 * MIB


def test_failed_uploads_leave_no_lease_and_lose_no_buffer(machine, path, expected):
    device, failures = open_card(THREADS), [OSError("unreadable")] * (4 * THREADS)  # More than there are buffers.

    def fail_while_any_are_left():
        if failures:
            raise failures.pop()

    before_interleaving(device, fail_while_any_are_left)
    reader = Reader(path, device)
    while failures:
        with pytest.raises(OSError, match="unreadable"):
            reader.runner.load()
        assert not reader.pool.weights
    with reader:
        assert weights_on_card(reader) == expected
    assert machine.counts.live_bytes == 0


@pytest.mark.parametrize("trouble", [InterruptedError, DeviceLost])
def test_every_thread_stops_when_the_load_is_abandoned_or_the_card_is_lost(machine, path, trouble):
    device, slices, threads_before = open_card(THREADS), [], threading.active_count()

    def strike_at_the_tenth_slice():
        slices.append(None)
        if len(slices) >= 10 and trouble is DeviceLost:
            machine.ruined = True
        elif len(slices) >= 10:
            device.abandon()

    before_interleaving(device, strike_at_the_tenth_slice)
    reader = Reader(path, device)
    with pytest.raises(trouble):
        reader.runner.load()
    assert len(slices) < 10 + THREADS and not reader.pool.weights and threading.active_count() == threads_before
    machine.ruined = False  # So that the emulator can free what the lost card kept.


@pytest.mark.parametrize(("block_type", "rows", "columns"), [(F32, 40, 40_000), (Q4_K, 64, 256)])
def test_a_panel_is_interleaved_alike_whether_or_not_it_fits_a_buffer(machine, block_type, rows, columns):
    weights, device = Weights(), open_card(threads=1)
    matrix = weights.matrix(block_type, rows, columns)
    device._interleave(matrix, weights.contents[matrix], expected := np.empty(matrix.nbytes, np.uint8))
    with Bench(device, weights) as bench:
        assert (bench.weights[0].read(matrix.offset, matrix.nbytes) == expected).all()
