"""The penalties' history on the device changes no token, and keeps what the host sends for a step small."""

from functools import partial

import pytest

from engine.backends.cpu.device import CpuDevice
from engine.memory.host import HostBuffer
from engine.memory.ledger import Item
from engine.protocol.request import Sampling
from engine.scheduling.histories import Histories
from engine.scheduling.job import Exit
from statemachine import Event
from testkit.drafting import Coach, Rig
from testkit.models.llama import VOCAB_SIZE, write_llama
from testkit.splits import Split

PENALISED = Sampling(temperature=0.8, presence_penalty=0.7, frequency_penalty=0.6, repeat_penalty=1.2)
PROMPT = range(3, 80)


@pytest.fixture(scope="module")
def cpu():
    device = CpuDevice(1)
    yield device
    device.close()


def test_a_history_changes_no_token_through_drafts_retries_preemption_and_a_cache_hit(tiny_model, cpu, monkeypatch):
    with monkeypatch.context() as patch, Rig(tiny_model, cpu, no_draft=True) as rig:
        patch.setattr(Histories, "lease", lambda self: None)
        expected = rig.submit(PROMPT, 300, PENALISED)
        rig.finish()

    coach = partial(Coach, truth_of=lambda job: expected.output, vocabulary=VOCAB_SIZE)
    with Rig(tiny_model, cpu, cpu, placement=Split(cuts=(1,)), coach=coach, no_prefix_cache=False) as rig:
        jobs = [rig.submit(PROMPT, 300, PENALISED) for _ in range(2)]

        def run_until_stored(tokens):
            while not (jobs[0].admitted and jobs[0].sequence.stored_output_tokens >= tokens):
                assert rig.turn()

        run_until_stored(64)
        step = rig.scheduler.plan()
        rig.executor.allocate(step)
        rig.executor.run(step)
        rig.scheduler.on_completed(rig.executor.run(step))
        run_until_stored(128)
        rig.scheduler.dismiss(jobs[0], Exit(Event.PREEMPTED, "test"))
        run_until_stored(192)
        rig.finish()
        jobs.append(rig.submit(PROMPT, 300, PENALISED))
        rig.finish()
    assert [job.output for job in jobs] == [expected.output] * 3
    assert jobs[-1].cache_use.cached_tokens and all(job.draft.accepted for job in jobs)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(repeat_penalty=1.1, logit_bias={5: 1}), PENALISED])
def test_only_a_request_that_counts_its_output_leases_a_history(tiny_model, cpu, sampling):
    with Rig(tiny_model, cpu, no_draft=True) as rig:
        rig.submit(PROMPT, 1500, sampling)
        rig.turn(), rig.turn()
        assert rig.pools[0].ledger.items[Item.PENALTIES] == (sampling is PENALISED) * rig.pools[0].ledger.charge(6000)


@pytest.mark.parametrize("output_tokens", [100, 10_000])
def test_a_step_of_16_rows_sends_few_bytes_for_penalties_however_long_the_output(
    tmp_path, cpu, monkeypatch, output_tokens
):
    model = write_llama(tmp_path / "small.gguf", layers=1)
    coach = partial(Coach, truth_of=lambda job: range(20_000), vocabulary=VOCAB_SIZE, right_levels=0)
    with Rig(model, cpu, coach=coach, budget=15, max_ctx=20_000, fa_window=64) as rig:
        job = rig.submit(PROMPT, 15_000, PENALISED)
        job.output += [index % VOCAB_SIZE for index in range(output_tokens)]  # As if it had been preempted.
        while len(job.output) < output_tokens + 2:
            rig.turn()

        sent_bytes, run, write = [], rig.runner.run, HostBuffer.write

        def count_batch(shape, batches, *, followup=False):
            if not followup:
                assert len(batches[0].sampling_rows) == 16
                *_, biases, _, penalties, recent_tokens = batches[0].packed()
                sent_bytes.append(len(biases + penalties + recent_tokens))
            run(shape, batches, followup=followup)

        def count_write(buffer, offset, data):
            sent_bytes.append(data.size)
            write(buffer, offset, data)

        rig.runner.run = count_batch
        monkeypatch.setattr(HostBuffer, "write", count_write)
        for _ in range(70):
            rig.turn()
    assert len(sent_bytes) == 71 and max(sent_bytes) <= 300, "each step sends 64 tokens, and one of them 64 more"
