"""How often a cycle of speculation waits for the card, and what becomes of the followup that it leaves running.

The emulated card runs queued work only when something waits for it, so a missing wait shows as work that has not run.
"""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from engine.errors import DeviceLost, StateSpoiled
from engine.programs.program import Purpose
from engine.scheduling.job import Exit
from statemachine import Event
from testkit import emulator
from testkit.devices import require_emulator
from testkit.drafting import Coach, Rig
from testkit.emulator import errors
from testkit.models.llama import VOCAB_SIZE

pytestmark = pytest.mark.emulator

WIDTH = 3


@pytest.fixture
def machine():
    require_emulator()
    with emulator.fresh(cards="1GiB") as machine:
        yield machine


@contextmanager
def decoding(files, draft, streams=1):
    """Yield a hybrid's rig whose graphs have all been captured, and whose last step has left its followup running."""
    from engine.backends.cuda.device import CudaDevice

    coach = partial(Coach, truth_of=lambda job: [1] * 100, vocabulary=VOCAB_SIZE, right_levels=0)
    with Rig(files["hybrid"], CudaDevice(threads=1), draft=str(files[draft]), budget=WIDTH, coach=coach) as rig:
        for job in [rig.submit([1, 2], 100) for _ in range(streams)]:
            job.top_logprobs = None
        for _ in range(3):
            rig.turn()
        yield rig


def programs_and_waits(machine, rig):
    replays, waits = machine.counts.replays, machine.counts.waits
    rig.turn()
    return machine.counts.replays - replays, machine.counts.waits - waits


@pytest.mark.parametrize("draft", ["dflash", "dflash2"])
def test_a_dflash_cycle_waits_twice(files, machine, draft):
    with decoding(files, draft) as rig:
        assert [programs_and_waits(machine, rig) for _ in range(2)] == [(3, 2)] * 2


def test_an_mtp_cycle_waits_once_for_each_program_however_many_streams_it_has(files, machine):
    with decoding(files, "mtp", streams=2) as rig:
        programs, waits = programs_and_waits(machine, rig)
        assert waits == programs > 2


@pytest.mark.parametrize("draft", ["dflash", "mtp"])
def test_a_move_reads_the_state_that_the_followup_writes(files, machine, draft):
    with decoding(files, draft) as rig:
        state, card_ms = rig.scheduler.running[0].sequence.holdings[0].recurrent.buffer, machine.clock_ms
        moved = state.read_beside_steps(0, np.empty(rig.model.recurrent_bytes, np.uint8))
        assert machine.clock_ms > card_ms, "the followup had been waited for"
        np.testing.assert_array_equal(moved, state.read(0, moved.size))


def test_a_job_that_leaves_keeps_its_memory_until_the_followup_has_run(files, machine):
    with decoding(files, "dflash") as rig:
        card_ms = machine.clock_ms
        rig.scheduler.dismiss(rig.scheduler.running[0], Exit(Event.CANCELLED, "client_left"))
        assert machine.clock_ms > card_ms  # Had its memory gone first, the kernels would have crashed.


def fail_once_queued(rig, status, is_chosen):
    """Make the card fail with `status` when it comes to the end of the next program that `is_chosen`."""
    run, stream = rig.runner.run, rig.runner._devices[0].card._stream

    def fail():
        raise errors.CUDARuntimeError(status)

    def run_and_fail(shape, batches, *, followup=False):
        if is_chosen(shape, followup):
            rig.runner.run = run
            stream._enqueue(fail)
        run(shape, batches, followup=followup)

    rig.runner.run = run_and_fail


@pytest.mark.parametrize("status", [errors.ILLEGAL_ADDRESS, errors.OUT_OF_MEMORY])
@pytest.mark.parametrize("finder", ["step", "move"])
def test_a_followup_that_fails_late_loses_the_card_and_nothing_goes_on_from_its_state(files, machine, status, finder):
    with decoding(files, "dflash") as rig:
        [job] = rig.scheduler.running
        fail_once_queued(rig, status, lambda shape, followup: followup)
        rig.turn()
        sent, state = len(job.output), job.sequence.holdings[0].recurrent.buffer
        with pytest.raises(DeviceLost):
            rig.turn() if finder == "step" else state.read_beside_steps(0, np.empty(4, np.uint8))
        assert state.card.is_lost and len(job.output) == sent
        if finder == "step":
            rig.scheduler.on_fault(fatal=True)


def test_a_step_that_runs_out_of_memory_while_it_is_waited_for_does_not_lose_the_card(files, machine):
    with decoding(files, "dflash") as rig:
        fail_once_queued(rig, errors.OUT_OF_MEMORY, lambda shape, followup: shape.purpose is Purpose.VERIFY)
        with pytest.raises(StateSpoiled):
            rig.turn()
        rig.scheduler.on_out_of_memory("", spoiled=True)
        assert rig.turn()
