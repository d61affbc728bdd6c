"""Moves between the card, the host and the disk, in small scenes, and the bugs in them that the simulation catches."""

import pytest

from engine import EngineSettings
from engine.memory.ledger import Item, Ledger
from engine.memory.transfer import Lane, Transfer
from engine.prefixes import disk
from engine.prefixes.tree import Tier
from engine.scheduling.job import Exit, Job
from engine.scheduling.moves import Moves
from engine.scheduling.watchdog import MAX_SILENCE_S
from engine.units import GIB, MIB
from statemachine import Event, State
from tests.engine.scheduling.simulation.moves import FakeFolder
from tests.engine.scheduling.simulation.world import Simulation


def card(model, memory_mib=64, seed=0, host_bytes=GIB):
    settings = EngineSettings(model="", no_draft=True)
    return Simulation(model, settings, Ledger("card", memory_mib * MIB, 4096), seed, host_budget_bytes=host_bytes)


def beside_a_stream(model, tier):
    """Return a simulation with slow moves, a running stream, and a new request whose history is in `tier`."""
    simulation = card(model)
    if tier is Tier.DISK:
        simulation.use_disk(GIB)
    earlier = simulation.submit(900, 1)
    simulation.finish()
    simulation.assembly.cache.clear() if tier is Tier.DISK else simulation.sleep()
    stream = simulation.submit(10, 300, stops=False)
    while not stream.jobs[0].output:
        simulation.turn()
    simulation.mover.speeds = [1]
    return simulation, stream.jobs[0], simulation.submit(10, 5, after=earlier.prompt).jobs[0]


@pytest.mark.parametrize("tier", [Tier.HOST, Tier.DISK])
def test_a_stream_goes_on_while_another_request_gets_its_history_back(model, hybrid, windowed, tier):
    for each in (model, hybrid, *windowed):
        simulation, stream, newcomer = beside_a_stream(each, tier)
        while not newcomer.owner.promised:
            simulation.turn()
        assert newcomer.cache_use.cached_tokens == 900
        assert len(stream.output) > 3 and not simulation.seen["stream waited"]
        simulation.finish()


@pytest.mark.parametrize("tier", [Tier.HOST, Tier.DISK])
def test_a_request_that_is_cancelled_under_its_move_ends_at_once_and_holds_nothing(hybrid, tier):
    simulation, stream, newcomer = beside_a_stream(hybrid, tier)
    while len(stream.output) < 8:
        simulation.turn()
    assert newcomer.is_paused and newcomer.held_pages
    simulation.scheduler.dismiss(newcomer, Exit(Event.CANCELLED, "client_left"))
    assert newcomer.machine.state is State.CANCELLED and simulation.pool.pages.live_pages == stream.held_pages
    simulation.finish()


def test_a_stream_goes_on_while_room_is_made_for_another_request(model):
    simulation = card(model, memory_mib=14)
    simulation.submit(1000, 1)
    simulation.finish()
    [stream] = simulation.submit(10, 50, stops=False).jobs
    while not stream.output:
        simulation.turn()
    simulation.mover.speeds = [1]
    newcomer = simulation.submit(1000, 1)
    while not newcomer.promised:
        simulation.turn()
    assert len(stream.output) > 5 and not simulation.seen["stream waited"]
    assert simulation.seen["evict host"] and not simulation.seen["evict nowhere"]
    simulation.finish()


def test_room_for_a_streams_next_page_is_made_before_it_is_needed(model):
    simulation = card(model, memory_mib=12)
    simulation.submit(1000, 1)
    simulation.finish()
    simulation.mover.speeds = [1]
    simulation.submit(10, 800, stops=False)
    simulation.finish()
    assert simulation.seen["evict host"] > 1
    assert not simulation.seen["stream waited"] and not simulation.seen["evict nowhere"]


def test_an_eviction_that_hangs_costs_the_cache_and_not_the_stream(model):
    simulation = card(model, memory_mib=12)
    simulation.submit(1000, 1)
    simulation.finish()
    [stream] = simulation.submit(10, 800, stops=False).jobs
    while not stream.output:
        simulation.turn()
    simulation.mover.speeds = [0]
    while stream.exit is None:
        simulation.turn()
    assert len(stream.output) == 800 and simulation.seen["stream waited"] and simulation.seen["evict nowhere"]
    simulation.scheduler.moves.give_up()
    assert not simulation.assembly.host.items[Item.CACHE]


def resume_from_the_disk(simulation, prompt):
    """Return how many tokens a request with this history finds once memory is empty, and how long it takes."""
    simulation.assembly.cache.clear()
    started_s, [job] = simulation.now_s, simulation.submit(10, 1, after=prompt).jobs
    while job.exit is None:
        simulation.turn()
    assert job.machine.state is State.DONE
    took_s = simulation.now_s - started_s
    while simulation.turn():  # It must become idle, or it could not sleep.
        pass
    return job.cache_use.cached_tokens, took_s


@pytest.mark.parametrize("lane", [Lane.DISK_LOOKUP, Lane.DISK_READ])
def test_a_disk_that_hangs_delays_one_request_and_is_used_again_when_it_answers(hybrid, lane):
    simulation = card(hybrid)
    simulation.use_disk(GIB)
    prompt = simulation.submit(300, 1).prompt
    simulation.finish()
    simulation.mover.hung_lanes = {lane, Lane.DISK_WRITE}
    (first, first_s), *later = (resume_from_the_disk(simulation, prompt) for _ in range(3))
    assert first == 0 and MAX_SILENCE_S < first_s < MAX_SILENCE_S + 1
    assert all(cached == 0 and took_s < 1 for cached, took_s in later)
    assert simulation.seen["move_failed"] == 2 and all(len(each) <= 1 for each in simulation.mover.lanes.values())
    simulation.mover.hung_lanes = set()
    simulation.mover.advance()
    assert resume_from_the_disk(simulation, prompt)[0] == 300


def test_a_slow_disk_is_not_taken_for_a_hung_one(model):
    simulation, _, newcomer = beside_a_stream(model, Tier.DISK)
    while not newcomer.owner.promised:
        simulation.turn()
        simulation.now_s += MAX_SILENCE_S / 4
    assert simulation.now_s > 3 * MAX_SILENCE_S and newcomer.cache_use.cached_tokens == 900


def test_a_conversation_that_is_larger_than_the_disk_keeps_its_start(model):
    simulation = card(model)
    simulation.use_disk(3 * MIB)
    earlier = simulation.submit(900, 1)
    simulation.finish()
    simulation.assembly.cache.clear()
    [again] = simulation.submit(0, 1, after=earlier.prompt).jobs
    simulation.finish()
    assert again.cache_use.cached_tokens == 5 * 64


def ending_as_if_done(self, done=None, end=Transfer.end):
    end(self, [True] * len(self.parts) if self.lane is Lane.EVICTION else done)


def ending_only_when_over(self, done=None, end=Transfer.end):
    if self.is_over or not self.is_needed or not self.lane:
        end(self, done)


def stopping_before_the_checksum(self, name, header, pieces, read=FakeFolder.read):
    pieces = list(pieces)
    yield from (data for _, data in zip(pieces, read(self, name, header, pieces), strict=False))


def simulate_slow_moves(*models):
    for seed in range(40):
        simulation = card(models[seed % len(models)], 12, seed, host_bytes=8 * MIB)
        simulation.use_disk(400 * MIB)
        simulation.mover.speeds, simulation.mishap_chance = [1], 0.01
        simulation.run(50)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "fault", "complaint"),
    [
        ((Transfer, "end"), ending_as_if_done, "the answer changed|does not advance"),
        ((Job, "is_paused"), False, "the answer changed|does not advance"),
        ((Moves, "may_stall_streams"), lambda self: True, "longer than two steps"),
        ((FakeFolder, "read"), stopping_before_the_checksum, "the answer changed"),
        ((disk.DiskCache, "reading"), lambda *arguments: disk.Part(lambda staging: iter(())), "the answer changed"),
    ],
    ids=[
        "a failed move counts",
        "a job runs under its move",
        "streams wait for any eviction",
        "no checksum",
        "lost read",
    ],
)
def test_a_planted_bug_in_moves_is_caught(model, hybrid, monkeypatch, target, fault, complaint):
    monkeypatch.setattr(*target, fault)
    with pytest.raises(AssertionError, match=complaint):
        simulate_slow_moves(model, hybrid)


@pytest.mark.slow
def test_a_move_that_outlives_its_job_is_caught(model, hybrid, monkeypatch):
    """With recurrent state, the ledger may object before any invariant is checked: a lease is released twice."""
    monkeypatch.setattr(Transfer, "end", ending_only_when_over)
    with pytest.raises(AssertionError, match=r"the answer changed|leaked|waits for nothing"):
        simulate_slow_moves(model)
    simulation, stream, newcomer = beside_a_stream(hybrid, Tier.HOST)
    while len(stream.output) < 8:
        simulation.turn()
    simulation.scheduler.dismiss(newcomer, Exit(Event.CANCELLED, "client_left"))
    with pytest.raises(KeyError, match="RECURRENT"):
        simulation.finish()
