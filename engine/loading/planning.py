"""Predicts one request's memory use, by running it through the real scheduler with no device behind the ledger."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial

from engine.backends.choice import Choice, choose_device, open_device
from engine.compression.heads import open_drafter
from engine.compression.policy import Policy
from engine.errors import DeviceLost, NoRoom, StartupError, Trouble, Unserved
from engine.loading.assembly import Assembly, assemble
from engine.loading.hardware import devices_of
from engine.loading.placement import Placement
from engine.loading.shared import SharedDevices
from engine.memory.budget import Budget, budget_of
from engine.memory.host import Capacity, host_capacity
from engine.models.model import open_model
from engine.models.partition import MAIN
from engine.protocol.request import Logprob, Sampling
from engine.scheduling.arrival import ASSURED_OUTPUT_TOKENS, Arrival
from engine.scheduling.job import Compression, Job, SampledToken, Step
from engine.settings import EngineSettings
from statemachine import Machine, State

REHEARSED_STEPS = 256  # A plan simulates each of an answer's last this many steps, but only some of those before.


@dataclass(frozen=True)
class Phase:
    """One device's bytes by category, at their peak while a request is in one state, such as prefill or decoding."""

    state: str
    device: str
    items: Mapping[str, int]  # The bytes of each item.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `parkade plan` reports: whether one request fits, the memory that it needs, and the limits that it meets.

    `phases` itemises the memory for each device and state of the request. If the request does not fit, they show the
    minimum that it would need, and `refusal` says why. `budget_bytes` and `peak_bytes` are the main device's.
    """

    fits: bool
    budget_bytes: int
    peak_bytes: int
    max_prompt_tokens: int
    draft: str  # What drafts are made by: the kind of the draft model, or else `ngram` or `none`.
    draft_width: int = 0  # The fewest draft tokens that memory allows in any step.
    draft_depth_tokens: int | None = None  # The length beyond which a draft model is parked, if within the limits.
    draft_advice: str | None = None
    context_advice: str | None = None  # Set if the requested context does not fit in memory.
    prompt_tokens: int
    kept_tokens: int | None = None  # The prompt's length after compression, if that applies, assuming it is all bulk.
    max_tokens_granted: int
    chunk_tokens: int
    placement: str
    budgets: Mapping[str, int] = field(default_factory=dict)  # The bytes for each device in `phases`.
    notices: Sequence[str] = ()  # About placement flags that could not take effect.
    refusal: str | None
    phases: Sequence[Phase]


def plan(settings: EngineSettings, prompt_tokens: int | None = None, max_tokens: int | None = None) -> Plan:
    """Work out whether one request fits in memory with these settings, without loading any weights.

    If `max_tokens` is given, all of it must fit, although the server would serve the request and cut its output short.
    It defaults to 256. The default prompt is the longest that fits beside that output, or longer if it takes that to
    fill `--max-ctx` or `--fit-ctx`. The model may first be downloaded or converted, and a device may be opened to
    measure its memory.
    """
    choice = choose_device(settings)
    placement, assembly = assemble_on_paper(settings, choice, budgets_on_paper(settings, [choice]))
    return plan_of(placement, assembly, settings, prompt_tokens, max_tokens)


def budgets_on_paper(settings: EngineSettings, choices: Sequence[Choice]) -> Callable[[str], Budget]:
    """Return a function that gives a device's budget, measuring the device only if `--memory` has no size for it."""
    return cache(
        lambda name: budget_of(settings, name, devices_of(choices), partial(_measure, name, choices[0], settings))
    )


def assemble_on_paper(
    settings: EngineSettings, choice: Choice, budget_for: Callable[[str], Budget], shared: SharedDevices | None = None
) -> tuple[Placement, Assembly]:
    """Place a model from its header, and return it with an Assembly that has no clock and no trace."""
    model = open_model(settings)
    drafter = calibrated.drafter if (calibrated := open_drafter(settings, choice.name)) else None
    return assemble(model, drafter, settings, choice, budget_for, lambda event, /, **fields: None, lambda: 0.0, shared)


def plan_of(
    placement: Placement,
    assembly: Assembly,
    settings: EngineSettings,
    prompt_tokens: int | None,
    max_tokens: int | None,
) -> Plan:
    """Do the work of `plan` for a model that has been placed. Its ledgers must be empty, and are left with leases."""
    arrival, model, main_device = assembly.arrival, assembly.model, assembly.pools[MAIN].ledger.device
    if arrival.is_pooled:  # It has no output to leave room for.
        prompt_tokens, max_tokens = prompt_tokens or arrival.max_prompt_tokens() or 1, None
    is_output_given, max_tokens = max_tokens is not None, max_tokens or ASSURED_OUTPUT_TOKENS
    max_tokens = 1 if arrival.is_pooled else max_tokens
    asked_tokens = min(settings.asked_context_tokens or 0, arrival.max_ctx)
    room_tokens = max(min(arrival.max_ctx, arrival.capacity_tokens + 1) - max_tokens, 0)
    longest_tokens = room_tokens if is_output_given else arrival.max_prompt_tokens(max_tokens)
    prompt_tokens = prompt_tokens or max(asked_tokens - max_tokens, room_tokens, 1)

    refusal, kept_tokens = None, _kept_tokens(assembly, settings, prompt_tokens, max_tokens)
    try:
        if assembly.scoring:
            assembly.scoring.require_room()
        if is_output_given and (kept_tokens or prompt_tokens) <= arrival.max_ctx:
            _require_whole_output(arrival, kept_tokens or prompt_tokens, max_tokens, longest_tokens)
        granted = arrival.grant(kept_tokens or prompt_tokens, max_tokens)
    except (Unserved, NoRoom) as error:
        refusal, granted, chunk_tokens, width = str(error), 0, arrival.min_chunk_tokens, 0
        output_tokens = max_tokens if is_output_given else arrival.assured_tokens(prompt_tokens, max_tokens)
        phases = _min_phases(assembly, prompt_tokens, output_tokens)
    else:
        phases, chunk_tokens, width = _rehearse(assembly, prompt_tokens, kept_tokens, max_tokens, settings)
    depth_tokens, advice = assembly.draft_limit() or (None, None)
    return Plan(
        fits=refusal is None,
        budget_bytes=assembly.pools[MAIN].ledger.budget_bytes,
        peak_bytes=max(sum(phase.items.values()) for phase in phases if phase.device == main_device),
        draft=assembly.draft_kind(settings),
        draft_width=width,
        draft_depth_tokens=depth_tokens,
        draft_advice=advice,
        context_advice=arrival.context_advice(asked_tokens) if asked_tokens else None,
        max_prompt_tokens=longest_tokens,
        prompt_tokens=prompt_tokens,
        kept_tokens=kept_tokens,
        max_tokens_granted=0 if arrival.is_pooled else granted,
        chunk_tokens=chunk_tokens,
        placement=placement.describe(model),
        budgets={pool.ledger.device: pool.ledger.budget_bytes for pool in assembly.pools},
        notices=placement.notices,
        refusal=refusal,
        phases=phases,
    )


def _require_whole_output(arrival: Arrival, prompt_tokens: int, max_tokens: int, longest_tokens: int) -> None:
    """Raise Unserved unless the prompt and all of `max_tokens` fit both the context limit and memory.

    `longest_tokens` is the longest prompt that would fit, for the error to report.
    """
    if prompt_tokens + max_tokens > arrival.max_ctx:
        message = f"a prompt of {prompt_tokens} tokens and {max_tokens} of output pass the limit of {arrival.max_ctx}"
        raise Unserved(Trouble.CONTEXT_EXCEEDED, f"{message}: shorten either, or raise --max-ctx")
    if refusal := arrival.refusal(prompt_tokens, max_tokens, longest_tokens):
        raise refusal


def _kept_tokens(assembly: Assembly, settings: EngineSettings, prompt_tokens: int, max_tokens: int) -> int | None:
    """Return the prompt's length after compression, assuming that all of it may be cut, or None if it stays whole."""
    policy = Policy(assembly.arrival, settings.prefill_threshold)
    compresses = assembly.scoring and not assembly.arrival.is_pooled
    if not compresses or not policy.applies(settings.prefill_compression, prompt_tokens, max_tokens):
        return None
    sizes = policy.sizes(prompt_tokens, 0, settings.prefill_keep_ratio, max_tokens)
    return sizes.allowance_tokens if sizes else None


def _min_phases(assembly: Assembly, prompt_tokens: int, output_tokens: int) -> list[Phase]:
    """Return the minimum memory that prefill and decoding would need, for a request that does not fit."""
    # Decoding peaks at its last step. The first token comes from prefill.
    spans = {State.PREFILL: prompt_tokens} | (
        {State.DECODING: prompt_tokens + output_tokens - 1} if output_tokens > 1 else {}
    )
    return [
        Phase(state.value, pool.ledger.device, pool.itemised(pool.cost(1, assembly.arrival.pages_for(tokens), shape)))
        for pool in assembly.pools
        for shape in [pool.costliest(assembly.arrival.steps_for(prompt_tokens))]
        for state, tokens in spans.items()
    ]


def _measure(name: str, choice: Choice, settings: EngineSettings) -> Capacity:
    if name == "cpu":
        return host_capacity()
    try:
        with closing(open_device(name, choice, settings)) as device:
            return device.capacity()
    except (StartupError, MemoryError, DeviceLost) as error:
        which = "" if name == choice.name else f"{name}="
        raise StartupError(
            f"to plan without the device, give a size such as --memory {which}22GiB ({error})"
        ) from error


class _Nobody:
    """Stands in for the request that owns `parkade plan`'s simulated job. It ignores the job's tokens and events."""

    promised = False

    def started(self) -> None: ...

    def add_run(self, job: Job, tokens: Sequence[int]) -> bool:
        return False

    def add_token(self, job: Job, pick: SampledToken) -> bool:
        return False

    def add_prompt_logprob(self, job: Job, logprob: Logprob) -> None: ...

    def ended(self, job: Job) -> None: ...


def _rehearse(
    assembly: Assembly, prompt_tokens: int, kept_tokens: int | None, max_tokens: int, settings: EngineSettings
) -> tuple[list[Phase], int, int]:
    """Run one request through the scheduler without computing anything, skipping long runs of similar steps.

    `kept_tokens` is the prompt's length after compression, if any. Return the peak memory for each device and state of
    the request, the largest prefill chunk, and the smallest draft width that was granted. The weights stay leased in
    `assembly` afterwards.
    """
    machine, prompt, scheduler = Machine("plan", 0.0), range(prompt_tokens), assembly.scheduler
    job = Job(owner=_Nobody(), machine=machine, prompt=prompt, max_tokens=max_tokens, sampling=Sampling(), seed=0)
    job.compressing = Compression(kept_tokens) if kept_tokens else None
    if assembly.arrival.is_pooled:
        job.is_pooled, job.draft_budget = True, 0
    assembly.lease_at_start(settings)
    scheduler.submit([job])
    peaks: list[dict[State, Mapping[str, int]]] = [{} for _ in assembly.pools]
    chunk_tokens = 0
    while step := scheduler.plan():
        if not isinstance(step, Step):
            scheduler.on_completed()
            continue
        scheduler.on_allocated()
        for pool, peak in zip(assembly.pools, peaks, strict=True):
            if pool.ledger.leased_bytes >= sum(peak.get(machine.state, {}).values()):
                peak[machine.state] = assembly.itemised(pool.ledger)
        if job.compressing:  # Every window is like the first.
            job.compressing.prompt = range(job.prompt_tokens)
        rows = step.rows.get(job, 0)
        chunk_tokens = max(chunk_tokens, rows)
        scheduler.on_completed([[SampledToken(0)] for _ in step.sampled])
        if machine.state is State.PREFILL:
            skipped_tokens = max(job.pending_tokens - max(rows, settings.chunk_tokens) - 1, 0)
            job.sequence.computed_tokens += skipped_tokens // rows * rows
        elif machine.state is State.DECODING:
            job.output += [0] * (job.room_tokens // REHEARSED_STEPS)
            job.sequence.computed_tokens = job.length - 1
    phases = [
        Phase(state.value, pool.ledger.device, items)
        for pool, peak in zip(assembly.pools, peaks, strict=True)
        for state, items in peak.items()
    ]
    return phases, chunk_tokens, job.draft.granted_width
