"""What the driver enforces on an emulated card: captures are undisturbed, and a step's inputs outlast it."""

import struct
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from engine.backends.device import Bindings
from engine.errors import DeviceLost
from engine.memory.ledger import Item, Ledger
from engine.units import GIB, MIB
from testkit import emulator
from testkit.devices import require_emulator
from testkit.emulator import errors
from testkit.workbench import chain

pytestmark = pytest.mark.emulator


CAPTURE_INVALIDATED = 901
COPY_WORD = "__global__ void copy_word(const int* source, int* target) { *target = *source; }"


@pytest.fixture
def machine():
    require_emulator()
    with emulator.fresh(cards="1GiB") as machine:
        yield machine


@pytest.fixture
def card(machine):
    from engine.backends.cuda.driver import Card

    return Card(0)


@pytest.fixture
def copy_word(card):
    kernel = card.compile(COPY_WORD, (), {"copy_word": 0})["copy_word"]
    return lambda source, target: card.launch(kernel, (1,), 1, (np.uint64(source), np.uint64(target)), 0)


@pytest.fixture
def words(card):
    """Pinned memory whose first word is 7, and second 0."""
    pinned = card.pin(8)
    pinned.bytes.view(np.int32)[:] = 7, 0
    return pinned


@pytest.mark.parametrize("call", ["wait", "free", "copy", "allocate", "launch"])
def test_another_threads_call_waits_until_a_capture_has_ended(card, copy_word, words, call):
    address = card.allocate(MIB)
    intrude = {
        "wait": card.wait,
        "free": lambda: card.free(address),
        "copy": lambda: card.copy(address, words.address, 8),
        "allocate": lambda: card.allocate(MIB),
        "launch": lambda: copy_word(words.address, address),
    }[call]
    with ThreadPoolExecutor() as pool:
        intrusions = []

        def launch_all():
            intrusions.append(pool.submit(intrude))
            assert not wait(intrusions, timeout=0.1).done
            copy_word(words.address, words.address + 4)

        graph = card.capture(launch_all)
        intrusions[0].result()
    card.replay(graph)
    card.wait()
    assert words.bytes.view(np.int32).tolist() == [7, 7]


def test_a_wait_within_a_capture_is_refused_before_it_reaches_the_card(card):
    with pytest.raises(AssertionError, match="may only launch"):
        card.capture(card.wait)
    card.wait()


@pytest.fixture
def invalidated_captures(machine, monkeypatch):
    """As on a card, where ending a capture fails once a launch within it has."""
    import cupy

    def end_capture(stream, end=cupy.cuda.Stream.end_capture):
        end(stream)
        raise errors.CUDARuntimeError(CAPTURE_INVALIDATED)

    monkeypatch.setitem(errors.RUNTIME_TEXTS, CAPTURE_INVALIDATED, "cudaErrorStreamCaptureInvalidated")
    monkeypatch.setattr(cupy.cuda.Stream, "end_capture", end_capture)
    return monkeypatch


def test_running_out_of_memory_in_a_capture_does_not_lose_the_card(machine, card, copy_word, words, request):
    patches = request.getfixturevalue("invalidated_captures")
    machine.faults.take_memory(GIB)  # A kernel's code is loaded at its first launch.
    with pytest.raises(MemoryError):
        card.capture(lambda: copy_word(words.address, words.address + 4))
    assert not card.is_lost

    patches.undo()
    machine.faults.take_memory(0)
    card.replay(card.capture(lambda: copy_word(words.address, words.address + 4)))
    card.wait()
    assert words.bytes.view(np.int32).tolist() == [7, 7]


def test_running_out_of_memory_for_the_graph_itself_does_not_lose_the_card(machine, card, copy_word, words):
    copy_word(words.address, words.address + 4)
    machine.faults.take_memory(GIB)
    with pytest.raises(MemoryError):
        card.capture(lambda: copy_word(words.address, words.address + 4))
    card.wait()


@pytest.mark.usefixtures("invalidated_captures")
@pytest.mark.parametrize(
    ("first_error", "raised", "message"),
    [(errors.CUDARuntimeError(errors.ILLEGAL_ADDRESS), DeviceLost, "illegal memory"), (KeyError("a"), KeyError, "a")],
)
def test_the_first_error_of_a_capture_is_the_one_that_is_raised(card, first_error, raised, message):
    def fail():
        raise first_error

    with pytest.raises(raised, match=message):
        card.capture(fail)
    assert card.is_lost == (raised is DeviceLost)


@pytest.mark.parametrize("in_graph", [False, True])
def test_inputs_are_not_rewritten_while_a_step_may_read_them(card, copy_word, words, in_graph):
    from engine.backends.cuda.buffers import CardBuffer, Staging
    from engine.backends.cuda.inputs import STEP, Inputs

    ledger, staging, inputs = Ledger("card", GIB, MIB), Staging(card, 1), Inputs(card)
    [lease] = ledger.take(Item.INPUTS, [2 * MIB])
    ledger.allocate(lambda lease: CardBuffer(staging, lease))
    bindings, row_count_offset = Bindings(lease.buffer, {}, lease.buffer), STEP.size - struct.calcsize("4i")

    def step():
        copy_word(lease.buffer.address + row_count_offset, words.address)

    graph = card.capture(step)
    inputs.send(bindings, chain([1, 2, 3]))
    card.replay(graph) if in_graph else step()
    for _ in range(2):  # The step before has not been waited for, and the second of these takes its buffer.
        inputs.send(bindings, chain([1]))
    card.wait()
    assert words.bytes.view(np.int32)[0] == 3
