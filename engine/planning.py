"""What one request would take, found by walking it through the real scheduler with no device behind the ledger."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from engine.assembly import Assembly
from engine.backends.choice import Choice, choose_device, open_device
from engine.errors import DeviceLost, StartupError, Unserved
from engine.files import ModelFile, locate
from engine.memory.budget import budget_bytes
from engine.memory.host import Capacity
from engine.memory.ledger import Item, Ledger
from engine.models.model import Model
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
    """For a request that does not fit, the phases hold the least that it would need."""

    fits: bool
    budget_bytes: int
    peak_bytes: int
    max_prompt_tokens: int
    draft_width: int = 0
    prompt_tokens: int
    max_tokens_granted: int
    chunk_tokens: int
    refusal: str | None
    phases: Sequence[Phase]


def plan(settings: EngineSettings, prompt_tokens: int | None = None, max_tokens: int | None = None) -> Plan:
    """By default, for the longest prompt that fits along with the output that every request is assured of."""
    model = Model(ModelFile(locate(settings.model, settings.convert_to)))
    choice = choose_device(settings)
    budget = budget_bytes(settings, choice.name, partial(_measure, choice, settings))
    ledger = Ledger(choice.name, budget, choice.footprint.granule_bytes)
    parts = Assembly(model, ledger, choice.footprint, settings, lambda event, /, **fields: None, clock_s=lambda: 0.0)
    arrival, pool = parts.arrival, parts.pool
    max_tokens = max_tokens or ASSURED_OUTPUT_TOKENS
    room_tokens = arrival.max_ctx - min(max_tokens, ASSURED_OUTPUT_TOKENS)
    prompt_tokens = prompt_tokens or max(min(arrival.max_prompt_tokens(max_tokens), room_tokens), 1)

    def cost(tokens: int, shape: Shape) -> dict[Item, int]:
        return pool.cost(1, ceil_div(tokens, PAGE_TOKENS), shape)

    refusal = None
    try:
        granted = output_tokens = arrival.grant(prompt_tokens, max_tokens)
    except Unserved as error:
        refusal, granted, chunk_tokens = str(error), 0, arrival.least_chunk_tokens
        output_tokens = arrival.assured_tokens(prompt_tokens, max_tokens)
        prefill = cost(prompt_tokens, arrival.least_step)
    else:
        prefill, chunk_tokens = _rehearse_prefill(parts, prompt_tokens)
    peaks = {State.PREFILL: prefill}
    if output_tokens > 1:  # Decoding peaks at its last step. The first token comes from prefill.
        peaks[State.DECODING] = cost(prompt_tokens + output_tokens - 1, arrival.least_step if refusal else Shape(1, 1))
    return Plan(
        fits=refusal is None,
        budget_bytes=parts.ledger.budget_bytes,
        peak_bytes=max(sum(items.values()) for items in peaks.values()),
        max_prompt_tokens=arrival.max_prompt_tokens(max_tokens),
        prompt_tokens=prompt_tokens,
        max_tokens_granted=granted,
        chunk_tokens=chunk_tokens,
        refusal=refusal,
        phases=[
            Phase(state.value, parts.ledger.device, {item.value: nbytes for item, nbytes in items.items()})
            for state, items in peaks.items()
        ],
    )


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


def _rehearse_prefill(parts: Assembly, prompt_tokens: int) -> tuple[dict[Item, int], int]:
    """What is held at the dearest step, and the largest chunk."""
    machine, prompt = Machine("plan", 0.0), range(prompt_tokens)
    job = Job(owner=_Nobody(), machine=machine, prompt=prompt, max_tokens=1, sampling=Sampling(), seed=0)
    parts.pool.lease_weights()
    parts.scheduler.submit([job])
    costs, chunks = [], []
    while step := parts.scheduler.plan():
        costs.append(parts.pool.cost(1, len(job.pages), step.shape))
        chunks.append(step.rows[job])
        parts.scheduler.held()
        parts.scheduler.land([Pick(0) for _ in step.sampled])
    return max(costs, key=lambda items: sum(items.values())), max(chunks)
