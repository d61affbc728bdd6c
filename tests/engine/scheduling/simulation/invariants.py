"""What must hold between any two turns, and of every step."""

from collections import Counter

from engine.errors import Trouble
from engine.memory.ledger import Item
from engine.prefixes.tree import Block, Tier, with_descendants
from engine.scheduling.arrival import ASSURED_OUTPUT_TOKENS
from statemachine import State


def check_arrival(simulation, client):
    """The decision must be that of a request alone: pinned here by what would and would not fit."""
    job, arrival = client.jobs[0], simulation.assembly.arrival.with_images(client.images)
    prompt_tokens = client.compression.max_kept_tokens if client.compression else len(client.prompt)
    trouble = job.exit and job.exit.error.trouble
    assert (trouble is Trouble.CONTEXT_EXCEEDED) == (prompt_tokens > arrival.max_ctx)
    too_long = prompt_tokens > arrival.max_prompt_tokens(client.max_tokens)
    assert (trouble in (Trouble.CONTEXT_EXCEEDED, Trouble.NEVER_FITS)) == too_long
    if not too_long:
        wanted = min(client.max_tokens or arrival.max_ctx, max(arrival.max_ctx - prompt_tokens, 1))
        assert min(wanted, ASSURED_OUTPUT_TOKENS) <= job.max_tokens <= wanted
        assert job.max_tokens == wanted or arrival.shortfall(prompt_tokens, job.max_tokens + 1)


def check_step(simulation, step):
    running = simulation.scheduler.running
    paused = [job for job in running if job.is_paused]
    assert running[0] in (*step.rows, step.scoring, *(step.encoding or ()), *paused), (
        "the oldest request does not advance"
    )
    assert all(job.sequence.awaits in simulation.scheduler.moves.in_flight for job in paused), "a job waits for nothing"
    simulation.seen["step beside a paused job"] += bool(paused)
    if min_rows := min(pool.min_streamed_rows for pool in simulation.assembly.pools):
        is_large = sum(step.rows.values()) >= min_rows
        assert is_large or not step.streams_experts, "experts were streamed for too few rows"
        simulation.seen["staging gave way"] += is_large and not step.streams_experts
    running = [job for job in running if job not in paused or job.machine.state is State.DECODING]
    assert all(job in step.rows for job in running if job.machine.state is State.DECODING), "a stream was stalled"
    reading = [job for job in running if job.machine.state is not State.DECODING and not job.compressing]
    reading = [job for job in reading if not job.span_to_encode]
    for job, rows in step.rows.items():
        assert not (job.images and job.images.unsplittable_at(job.computed_tokens + rows)), "an image was split"
        simulation.seen["image over the chunk"] += bool(job.images) and rows > simulation.settings.ubatch_size
    simulation.seen["encoded beside other jobs"] += bool(step.encoding and step.rows)
    shortest = min(reading, key=lambda job: job.pending_tokens, default=None)
    if reading and shortest.reads_whole:  # It cannot share a step with an input that fills the chunk.
        further = [job for job in running if job is not next(each for each in running if each.owner is job.owner)]
        assert sum(job.length for job in further) < simulation.settings.ubatch_size, "a large request keeps the slots"
        return
    waits_for_an_image = shortest and shortest.images and shortest.images.unsplittable_at(shortest.computed_tokens + 1)
    assert not reading or shortest in step.rows or waits_for_an_image, "a short chat waits for a long prompt"


def check_penalties(simulation, step):
    """After a step has run: the device that samples must have had each penalised answer's true tokens."""
    jobs = [job for job in step.sampled if job.sampling.counts_output]
    given = {each for device in simulation.devices for each in device.penalised}
    true = {(job.seed, job.length, tuple(job.output), tuple(job.tokens(job.length - 64, job.length))) for job in jobs}
    assert given == true, "the penalties changed"
    for job in jobs:
        has_stored = job.sequence.stored_output_tokens > 0
        simulation.seen["history read"] += has_stored
        simulation.seen["history rebuilt"] += has_stored and job.sequence.was_preempted
        simulation.seen["history gave way"] += job.machine.state is State.DECODING and not job.sequence.history


def check_stall(simulation):
    """Called while no step can run until a move ends."""
    if any(job.machine.state is State.DECODING for job in simulation.scheduler.running):
        simulation.seen["stream waited"] += 1
        assert simulation.stalled_s <= 2 * simulation.step_s + 1e-9, "a stream waited longer than two steps for a move"


def check_memory(simulation):
    assembly, running = simulation.assembly, simulation.scheduler.running
    for memory in simulation.memories:
        ledger = memory.ledger
        assert memory.held_bytes <= ledger.leased_bytes <= ledger.budget_bytes
        assert ledger.leased_bytes - ledger.items[Item.EXPERT_CACHE] <= ledger.peak_bytes <= ledger.budget_bytes
    kept = [each for root in assembly.cache._roots.values() for each in with_descendants(root) if each is not root]
    in_use = [block for job in running for block in job.sequence.blocks]
    assert sum(each.users for each in kept if isinstance(each, Block)) == len(in_use), "a block leaked"
    assert assembly.cache.shared_pages == len(in_use) - len(set(in_use))
    idle = {entry for tier in assembly.store.idle.values() for entry in tier}
    assert idle == set(kept) - set(in_use), "the cache cannot be evicted"
    moved_bytes = sum(each.stored.nbytes for each in kept if each.tier is Tier.HOST)
    parts = (part for move in simulation.own_moves if not move.has_ended for part in move.parts)
    moved_bytes += sum(part.host_lease.nbytes for part in parts if part.host_lease)
    assert assembly.host.items[Item.CACHE] == moved_bytes <= assembly.store.limit_bytes, "the host's cache leaked"
    embeddings = [job.sequence.embeddings for job in running if job.sequence.embeddings]
    assert simulation.pool.ledger.items[Item.IMAGES] == sum(lease.nbytes for lease in embeddings), "embeddings leaked"
    histories = {job: job.sequence.history for job in running if job.sequence.history}
    assert all(job.sampling.counts_output for job in histories), "a request without penalties paid for them"
    leased_bytes = sum(pool.ledger.items[Item.PENALTIES] for pool in assembly.pools)
    assert leased_bytes == sum(lease.nbytes for lease in histories.values()), "a history leaked"

    for site, pool in enumerate(assembly.pools):
        cached = [each.holdings[site] for each in kept if each.holdings]
        own = [job.sequence.holdings[site] for job in running]
        pages = [page for held in cached for page in held.pages]
        pages += [page for job in running for page in job.sequence.holdings[site].pages[len(job.sequence.blocks) :]]
        assert len({(page.slab, page.offset) for page in pages}) == len(pages), "two jobs write to one page"
        assert pool.ledger.items[Item.KV] == pool.pages.bytes_for(len(pages)), "pages leaked"
        windows = [
            (kind, page) for held in (*cached, *own) for kind, each in held.windows.items() for page in each.pages
        ]
        assert len({(page.slab, page.offset) for _, page in windows}) == len(windows), "two windows have one page"
        assert pool.ledger.items[Item.WINDOW] == pool.page_pools.bytes_for(Counter(kind for kind, _ in windows)), (
            "a window leaked"
        )
        states = {held.recurrent for held in (*cached, *own) if held.recurrent}
        assert pool.ledger.items[Item.RECURRENT] == sum(lease.nbytes for lease in states), "recurrent state leaked"


def check_queue(simulation):
    running, waiting, settings = simulation.scheduler.running, simulation.scheduler.waiting, simulation.settings
    assert len(running) <= settings.max_running
    assert all(job.machine.state is State.IDLE and not job.admitted for job in waiting)
    queued = {job.owner for job in waiting if not job.owner.promised}
    assert len(queued) <= settings.max_queue + settings.max_running, "the queue is not bounded"
    for jobs in (running, waiting):
        numbers = [_number(job.machine.request_id) for job in jobs if len(job.owner.jobs) == 1]
        assert numbers == sorted(numbers), "a job lost its age"


def check_start(simulation, request_id):
    """Only a short request may start ahead of one that came earlier and has not begun."""
    scheduler = simulation.scheduler
    [job] = (each for each in scheduler.running if each.machine.request_id == request_id)
    earlier = (each for each in scheduler.waiting if _number(each.machine.request_id) < _number(request_id))
    if any(all(answer.machine.path == [State.IDLE] for answer in each.owner.jobs) for each in earlier):
        longest = max(each.length for each in scheduler.waiting)
        assert job.prompt_tokens + job.max_tokens - 1 <= longest, "a request was overtaken"
        simulation.seen["passed"] += 1


def check_first_in_line(simulation):
    """It must wait only for older requests, and for one answer of each.

    Planning a step can itself make room, so it is a fault only if that is still so at the next.
    """
    scheduler, could_start = simulation.scheduler, None
    firsts = {job.owner: job for job in reversed(scheduler.running)}
    head = next((job for job in scheduler.waiting if job.owner not in firsts), None)
    if head and not scheduler._starved:
        older = [job for job in scheduler.running if firsts[job.owner] is job and job.ticket < head.ticket]
        has_slot = len(older) < simulation.settings.max_running
        if has_slot and (not older or simulation.assembly.planner.has_room_for([*older, head])):
            could_start = head, len(head.machine.path)
            assert could_start != simulation.could_start, "the first in line was delayed"
    simulation.could_start = could_start


def _number(request_id):
    return int(request_id.split("/")[0])


def check_nothing_is_left(simulation):
    """Once the cache and every model have been let go."""
    for memory in simulation.memories:
        assert memory.held_bytes == memory.ledger.leased_bytes == 0, "memory leaked"
