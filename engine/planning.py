"""What one request would take, found by walking it through the real scheduler with no device behind the ledger."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from engine.assembly import Assembly
from engine.backends.choice import Choice, choose_device, open_device
from engine.errors import DeviceLost, StartupError, Unserved
from engine.memory.budget import budget_of
from engine.memory.host import Capacity, host_capacity
from engine.memory.pool import MemoryPool
from engine.models.division import MAIN, Division
from engine.models.model import open_model
from engine.placement import place, pools_for
from engine.programs.operands import PAGE_TOKENS
from engine.programs.program import Shape
from engine.request import Sampling
from engine.scheduling.arrival import ASSURED_OUTPUT_TOKENS
from engine.scheduling.job import Job, Pick
from engine.settings import EngineSettings
from engine.units import ceil_div
from statemachine import Machine, State


@dataclass(frozen=True)
class Phase:
    state: str
    device: str
    items: Mapping[str, int]  # Bytes, at the phase's peak.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """For a request that does not fit, the phases hold the least that it would need.

    The budget and the peak are the main device's.
    """

    fits: bool
    budget_bytes: int
    peak_bytes: int
    max_prompt_tokens: int
    draft_width: int = 0
    prompt_tokens: int
    max_tokens_granted: int
    chunk_tokens: int
    placement: str
    refusal: str | None
    phases: Sequence[Phase]


def plan(settings: EngineSettings, prompt_tokens: int | None = None, max_tokens: int | None = None) -> Plan:
    """By default, for the longest prompt that fits along with the output that every request is assured of."""
    model, choice = open_model(settings), choose_device(settings)
    budgets = [
        budget_of(settings, name, choice.name, host_capacity if name == "cpu" else partial(_measure, choice, settings))
        for name in choice.sites
    ]
    placement = place(model, settings, budgets)
    division = Division(model, placement.on_host)
    pools = pools_for(division, budgets)
    parts = Assembly(
        division, pools, settings, lambda event, /, **fields: None, lambda: 0.0, placement.pin(model, settings)
    )
    arrival = parts.arrival
    max_tokens = max_tokens or ASSURED_OUTPUT_TOKENS
    room_tokens = arrival.max_ctx - min(max_tokens, ASSURED_OUTPUT_TOKENS)
    prompt_tokens = prompt_tokens or max(min(arrival.max_prompt_tokens(max_tokens), room_tokens), 1)

    refusal = None
    try:
        granted = output_tokens = arrival.grant(prompt_tokens, max_tokens)
    except Unserved as error:
        refusal, granted, chunk_tokens = str(error), 0, arrival.least_chunk_tokens
        output_tokens = arrival.assured_tokens(prompt_tokens, max_tokens)
        shapes = arrival.least_steps
    else:
        shapes, chunk_tokens = _rehearse_prefill(parts, prompt_tokens, settings.ubatch_size)
    spans = {State.PREFILL: (prompt_tokens, shapes)}
    if output_tokens > 1:  # Decoding peaks at its last step. The first token comes from prefill.
        spans[State.DECODING] = (prompt_tokens + output_tokens - 1, shapes if refusal else {Shape(1, 1)})
    phases = [_phase(state, pool, *span) for pool in pools for state, span in spans.items()]
    return Plan(
        fits=refusal is None,
        budget_bytes=pools[MAIN].ledger.budget_bytes,
        peak_bytes=max(sum(phase.items.values()) for phase in phases if phase.device == choice.name),
        max_prompt_tokens=arrival.max_prompt_tokens(max_tokens),
        prompt_tokens=prompt_tokens,
        max_tokens_granted=granted,
        chunk_tokens=chunk_tokens,
        placement=placement.describe(model, choice.name),
        refusal=refusal,
        phases=phases,
    )


def _phase(state: State, pool: MemoryPool, tokens: int, shapes: set[Shape]) -> Phase:
    cost = pool.cost(1, ceil_div(tokens, PAGE_TOKENS), pool.dearest(shapes))
    return Phase(state.value, pool.ledger.device, pool.itemised(cost))


def _measure(choice: Choice, settings: EngineSettings) -> Capacity:
    try:
        with closing(open_device(choice, settings)) as device:
            return device.capacity()
    except (StartupError, MemoryError, DeviceLost) as error:
        raise StartupError(f"to plan without the device, give a size such as --memory 22GiB ({error})") from error


class _Nobody:
    promised = False

    def started(self) -> None: ...

    def picked(self, job: Job, pick: Pick) -> bool:
        return True

    def ended(self, job: Job) -> None: ...


def _rehearse_prefill(parts: Assembly, prompt_tokens: int, ubatch_size: int) -> tuple[set[Shape], int]:
    """The shapes of its steps, and the largest chunk."""
    machine, prompt = Machine("plan", 0.0), range(prompt_tokens)
    job = Job(owner=_Nobody(), machine=machine, prompt=prompt, max_tokens=1, sampling=Sampling(), seed=0)
    for pool in parts.pools:
        pool.lease_weights()
    parts.scheduler.submit([job])
    shapes, chunks = set(), []
    while step := parts.scheduler.plan():
        shapes.add(step.shape)
        chunks.append(step.rows[job])
        parts.scheduler.held()
        parts.scheduler.land([Pick(0) for _ in step.sampled])
        job.stored += max(job.unread - ubatch_size - 1, 0) // chunks[-1] * chunks[-1]  # These steps would be alike.
    return shapes, max(chunks)
