"""Each move that the scheduler makes, in the smallest scene that calls for it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import EngineSettings, MemoryLimit, Trouble, plan
from engine.memory.footprint import Footprint
from engine.memory.ledger import Ledger
from engine.programs.operands import UNWINDOWED
from engine.programs.program import Shape
from engine.scheduling import queue
from engine.scheduling.job import Exit
from engine.units import GIB, MIB
from statemachine import Event, State
from tests.engine.scheduling.simulation.world import Simulation


def scene(model, memory_mib=64, **options):
    configuration = EngineSettings(
        model=str(model.file.path), device="cpu", memory=(MemoryLimit(memory_mib * MIB),), **options
    )
    return Simulation(model, configuration, Ledger("cpu", memory_mib * MIB, Footprint.granule_bytes))


def path(client):
    return " ".join(client.jobs[0].machine.path)


def events(simulation, name):
    return [fields for event, fields in simulation.trace if event == name]


def test_a_newcomer_is_held_rather_than_slow_down_a_running_request(model):
    simulation = scene(model, memory_mib=12)
    first, second = (simulation.submit(600, 20, stops=False) for _ in range(2))
    assert simulation.pool.shortfall(2, pages={UNWINDOWED: 20}, shape=Shape(32, 1)) is None, (
        "both would fit, at a crawl"
    )
    while not first.jobs[0].output:
        simulation.turn()
        assert second.jobs[0].machine.state is State.IDLE
    simulation.finish()
    assert path(first) == path(second) == "IDLE PARKED PREFILL DECODING REPARK DONE"


def test_the_chunk_shrinks_to_fit_and_the_trace_says_so_once(model):
    simulation = scene(model, memory_mib=12)
    simulation.submit(900, 1)  # 8 MiB of pages. A row takes 13 KiB of scratch, so 256 fit in the rest and 512 do not.
    simulation.finish()
    assert [(clamp["requested"], clamp["granted"]) for clamp in events(simulation, "clamp")] == [(512, 256)]


def test_the_youngest_is_preempted_and_is_then_exempt_from_the_queues_limits(model):
    simulation = scene(model, memory_mib=8, queue_timeout=0.5, max_queue=0, no_draft=True)
    older, younger = (simulation.submit(100, 500, stops=False) for _ in range(2))
    simulation.finish()
    assert path(older) == "IDLE PARKED PREFILL DECODING REPARK DONE"
    assert path(younger) == "IDLE PARKED PREFILL DECODING REPARK IDLE PARKED PREFILL DECODING REPARK DONE"
    assert younger.jobs[0].machine.seconds_in[State.IDLE] > 0.5
    assert len(younger.jobs[0].output) == 500


def test_recurrent_state_is_counted_on_arrival(model, hybrid):
    refusals = [scene(each, memory_mib=8).submit(1500, None).jobs[0].exit.error for each in (model, hybrid)]
    assert refusals[1].details["needed_bytes"] - refusals[0].details["needed_bytes"] == hybrid.recurrent_bytes
    assert refusals[1].details["max_prompt_tokens"] < refusals[0].details["max_prompt_tokens"]
    assert "recurrent 1.5" in str(refusals[1])


def test_a_preempted_hybrid_gives_up_its_state_and_comes_back_with_the_same_tokens(hybrid):
    alone, crowded = scene(hybrid), scene(hybrid, memory_mib=11)
    answers = [[simulation.submit(100, 500, stops=False) for _ in range(2)] for simulation in (alone, crowded)]
    alone.finish()
    crowded.finish()
    assert events(crowded, "preempt") and not events(alone, "preempt")
    assert [client.jobs[0].output for client in answers[0]] == [client.jobs[0].output for client in answers[1]]


def test_a_short_chat_does_not_wait_for_a_long_prompt(model):
    simulation = scene(model)
    long, _ = simulation.submit(2000, 1), simulation.turn()
    short = simulation.submit(20, 10, stops=False)
    for _ in range(10):
        if not short.endings:
            simulation.turn()
    assert short.endings
    assert 512 < long.jobs[0].computed_tokens < 2000


def test_the_queue_is_bounded_and_its_refusal_says_when_to_return(model):
    simulation = scene(model, max_running=1, max_queue=4)
    clients = [simulation.submit(10, 5) for _ in range(50)]
    simulation.finish()
    assert all(path(client).endswith("DONE") for client in clients[:5])
    for client in clients[5:]:
        error = client.jobs[0].exit.error
        assert (path(client), error.trouble, error.retry_after_s) == ("IDLE REJECTED", Trouble.BUSY, 1)


def test_the_text_that_waits_is_bounded_but_answers_share_theirs(model, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED_TOKENS", 1000)
    simulation = scene(model, max_running=1)
    assert simulation.submit(1500, 1).jobs[0].exit is None, "one may always wait"
    simulation.turn()
    clients = [simulation.submit(400, 1, choices=3) for _ in range(3)]
    assert [client.jobs[0].exit and client.jobs[0].exit.error.trouble for client in clients] == [
        None,
        None,
        Trouble.BUSY,
    ]
    simulation.finish()


def test_a_preempted_request_computes_nothing_twice_if_the_host_has_room(hybrid):
    settings = EngineSettings(model="", no_draft=True)
    simulation = Simulation(hybrid, settings, Ledger("card", 11 * MIB, 4096), host_budget_bytes=64 * MIB)
    clients, rows, run = [simulation.submit(100, 500, stops=False) for _ in range(2)], [], simulation.device.run
    simulation.device.run = lambda program, bindings, batch: rows.extend(batch.rows) or run(program, bindings, batch)
    simulation.finish()
    assert events(simulation, "preempt") and len(rows) == sum(client.jobs[0].length - 1 for client in clients)


def test_a_short_chat_does_not_wait_for_100k_tokens_on_the_27b(large):
    simulation = Simulation(large, EngineSettings(model=""), Ledger("card", 23 * GIB, 2 * MIB))
    long, _ = simulation.submit(100_000, 1), simulation.turn()
    short = simulation.submit(50, 20, stops=False)
    while not short.endings:
        simulation.turn()
    assert path(short).endswith("DONE") and 512 < long.jobs[0].computed_tokens < 3000


def test_a_client_that_leaves_while_its_request_is_in_repark_ends_it_once(model):
    simulation, states = scene(model), []
    client = simulation.submit(100, 50, stops=False)
    [job] = client.jobs

    def leave_during_the_step():
        if job.machine.state is not State.IDLE:
            states.append(job.machine.state)
            simulation.scheduler.dismiss(job, Exit(Event.CANCELLED, "client_left"))

    simulation.turn(leave_during_the_step)
    simulation.finish()
    assert states == [State.PARKED, State.REPARK] and path(client) == "IDLE PARKED REPARK CANCELLED"


def test_a_request_that_waits_too_long_is_refused(model):
    simulation = scene(model, max_running=1, queue_timeout=1.0, no_draft=True)
    simulation.submit(10, 200, stops=False)
    late = simulation.submit(10, 5)
    simulation.finish()
    assert late.jobs[0].exit.cause == "queue_timeout"
    assert 1.0 < late.jobs[0].machine.seconds_in[State.IDLE] < 1.1


def test_memory_taken_by_another_program_is_a_refusal_and_then_a_normal_answer(model):
    simulation = scene(model)
    simulation.device.taken_by_others_bytes = 60 * MIB
    refused = simulation.submit(1000, 5)
    while simulation.turn():
        pass
    assert path(refused) == "IDLE PARKED REPARK REJECTED"
    assert refused.jobs[0].exit.error.trouble is Trouble.MEMORY_TAKEN
    served = simulation.submit(1000, 5)
    simulation.finish()
    assert path(served).endswith("DONE")


def test_when_memory_is_taken_the_chunk_gives_way_before_the_request(model):
    simulation = scene(model)
    simulation.device.taken_by_others_bytes = 54 * MIB  # Leaves room for the pages, but not for 512 rows of scratch.
    client = simulation.submit(1000, 5)
    while simulation.turn():
        pass
    assert path(client) == "IDLE PARKED PREFILL DECODING REPARK DONE"


def test_a_request_for_many_answers_does_not_keep_others_waiting_for_them_all(model):
    simulation = scene(model, max_running=2, no_draft=True)  # So that two answers end together.
    many, _ = simulation.submit(10, 30, choices=20, stops=False), simulation.turn()
    single = simulation.submit(10, 1)
    while not single.endings:
        simulation.turn()
    assert not many.endings
    simulation.finish()


def test_weights_that_cannot_all_be_held_are_not_held_at_all(model):
    simulation = scene(model)
    pool, device = simulation.pool, simulation.device
    pool.release_weights()
    device.taken_by_others_bytes = device.budget_bytes - pool.weight_bytes + 1
    with pytest.raises(MemoryError):
        simulation.runner.load()
    assert simulation.ledger.leased_bytes == device.held_bytes == 0


def test_the_remedy_in_a_refusal_is_enough_and_no_more(model):
    refusal = scene(model, memory_mib=8).submit(1500, None).jobs[0].exit.error
    needed_mib = int(str(refusal).rsplit("raise --memory to ", 1)[1].removesuffix("MiB"))
    assert scene(model, needed_mib).submit(1500, None).jobs[0].exit is None
    assert scene(model, needed_mib - 1).submit(1500, None).jobs[0].exit.error.trouble is Trouble.NEVER_FITS


def test_with_max_ctx_fit_a_long_prompt_is_too_long_rather_than_too_large(model):
    simulation = scene(model, memory_mib=8, max_ctx="fit")
    limit = simulation.assembly.arrival.max_ctx
    assert simulation.submit(limit, None).jobs[0].exit is None
    assert simulation.submit(limit + 1, None).jobs[0].exit.error.trouble is Trouble.CONTEXT_EXCEEDED
    simulation.finish()


@pytest.mark.slow
@settings(max_examples=60)
@given(st.integers(4, 30), st.integers(1, 2100), st.integers(1, 400), st.sampled_from([5, 64, 200, 512]))
def test_the_plan_is_what_happens(model, memory_mib, prompt_tokens, max_tokens, ubatch_size):
    simulation = scene(model, memory_mib, ubatch_size=ubatch_size)
    [job] = simulation.submit(prompt_tokens, max_tokens, stops=False).jobs
    simulation.finish()
    planned = plan(simulation.settings, prompt_tokens, max_tokens)
    assert planned.fits == (job.machine.state is State.DONE and len(job.output) == max_tokens)
    if planned.fits:
        assert (planned.peak_bytes, planned.max_tokens_granted) == (simulation.ledger.peak_bytes, len(job.output))
    elif job.exit.error and job.exit.error.trouble is Trouble.NEVER_FITS:
        # The server would cut a long output short, so its refusal counts only the part that it assures.
        least = plan(
            simulation.settings, prompt_tokens, simulation.assembly.arrival.assured_tokens(prompt_tokens, max_tokens)
        )
        assert planned.peak_bytes >= least.peak_bytes == job.exit.error.details["needed_bytes"] > planned.budget_bytes
