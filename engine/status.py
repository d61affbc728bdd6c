"""A snapshot of the engine: its memory, its models and its open requests."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.assembly import Assembly
from engine.files.split import model_name
from engine.memory.pool import MemoryPool
from engine.models.division import MAIN
from statemachine import TRANSITIONS


@dataclass(frozen=True)
class MemoryStatus:
    device: str
    budget_bytes: int
    leased_bytes: int
    peak_bytes: int
    items: Mapping[str, int]


@dataclass(frozen=True)
class ModelStatus:
    name: str
    role: str
    resident: bool


@dataclass(frozen=True)
class LiveRequest:
    request_id: str
    state: str
    elapsed_ms: float
    prompt_tokens: int
    prefilled_tokens: int
    completion_tokens: int
    max_tokens_granted: int | None


@dataclass(frozen=True)
class Status:
    memory: Sequence[MemoryStatus]
    models: Sequence[ModelStatus]
    requests: Mapping[str, int]  # How many are in each state.
    live: Sequence[LiveRequest]
    lossy: Mapping[str, str | int]  # The settings in force that change answers.


def _memory_status(pool: MemoryPool) -> MemoryStatus:
    ledger = pool.ledger
    items = pool.itemised(ledger.items, pool.rollback_bytes)
    return MemoryStatus(ledger.device, ledger.budget_bytes, ledger.leased_bytes, ledger.peak_bytes, items)


def take_status(parts: Assembly, name: str, lossy: Mapping[str, str | int]) -> Status:
    now_s = parts.trace.clock_s()
    jobs = [*parts.scheduler.running, *parts.scheduler.waiting]
    counts = Counter(job.machine.state for job in jobs)
    models = [ModelStatus(name, "target", resident=bool(parts.pools[MAIN].weights))]
    if draft := parts.model.draft:
        models.append(ModelStatus(model_name(draft.parts.file.path), "draft", resident=parts.scheduler.holds_draft))
    return Status(
        memory=[_memory_status(pool) for pool in parts.pools],
        models=models,
        requests={state.value: counts[state] for state in TRANSITIONS},
        live=[
            LiveRequest(
                request_id=job.machine.request_id,
                state=job.machine.state.value,
                elapsed_ms=round(1000 * (now_s - job.machine.arrived_s), 1),
                prompt_tokens=job.prompt_tokens,
                prefilled_tokens=min(job.stored, job.prompt_tokens),
                completion_tokens=len(job.output),
                max_tokens_granted=job.max_tokens,
            )
            for job in jobs
        ],
        lossy=lossy,
    )
