"""The stages of start-up: open the devices, check that the model fits, load its weights, and log the result."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import structlog

from engine.backends.choice import Choice
from engine.backends.cpu.device import CpuDevice
from engine.backends.device import Bindings, Device
from engine.backends.runner import Runner
from engine.compression.calibration import calibrate
from engine.compression.heads import CalibratedModel, open_drafter
from engine.compression.scorer import Scorer
from engine.errors import ModelFileError, NoRoom
from engine.files.progress import progress_bar
from engine.loading.assembly import Assembly, assemble
from engine.loading.checking import check_kernels
from engine.loading.hardware import Hardware, devices_of
from engine.loading.names import for_each_servable, name_of
from engine.loading.placement import Placement
from engine.loading.shared import SharedDevices
from engine.memory.budget import Budget
from engine.memory.pool import MemoryPool
from engine.models.layout import Role
from engine.models.model import Model, open_model
from engine.models.partition import MAIN, Partition
from engine.programs.program import Program, Purpose, Shape
from engine.scheduling.remedies import memory_flag
from engine.settings import EngineSettings
from engine.text import Tokenizer
from engine.units import format_bytes

log = structlog.get_logger()

WARM_UP_ROWS = (1, 2, 4, 8, 16, 32, 64, 256)  # Together, these row counts reach every kernel that a model can use.


@dataclass(frozen=True)
class Prepared:
    """The open devices, budgets, placement and scheduler for a model that is known to fit but is not yet loaded."""

    settings: EngineSettings
    choice: Choice
    placement: Placement
    budgets: Sequence[Budget]
    assembly: Assembly
    devices: Sequence[Device]
    scorer: Scorer | None
    encoder_runner: Runner | None = None

    @property
    def other_runners(self) -> list[Runner]:
        """The runners of the prompt drafter and the image encoder, if there are any."""
        return [each for each in (self.scorer.runner if self.scorer else None, self.encoder_runner) if each]


@dataclass
class Candidate:
    """One model on its way to being served, before it has been placed."""

    settings: EngineSettings
    choice: Choice


@dataclass
class Opened(Candidate):
    """A model whose files have been found, and their headers read."""

    model: Model
    calibrated: CalibratedModel | None

    def warm_up_programs(self, card: str) -> Iterator[Program]:
        """Yield programs that reach every kernel which this model can use on a card."""
        model, choice = self.model, self.choice
        if card in (*choice.devices, *choice.spare_cards):
            purposes = [Purpose.PLAIN, Purpose.DRAFT] if model.draft else [Purpose.PLAIN]
            for each in (model.program(Shape(rows, rows, purpose)) for purpose in purposes for rows in WARM_UP_ROWS):
                yield replace(each, ops=(*each.ops, *model.op_list(each.shape).followup))
        if self.calibrated and card == choice.name:
            yield self.calibrated.drafter.program(self.calibrated.drafter.shape)
        if model.encoder and card == choice.name:
            yield from (model.encoder.program(Shape(rows, outputs)) for rows in WARM_UP_ROWS for outputs in (0, 1))


def prepare(candidates: Sequence[Candidate], on_failure: ExitStack) -> list[Prepared]:
    """Open the devices, measure their budgets, place each model and check the kernels, without loading any target.

    The models may be downloaded or converted, and the devices are warmed up. A prompt drafter with no saved choice of
    attention heads is run to choose them. Each device that is opened is pushed onto `on_failure`, so that the caller
    can close it. Raises NoRoom if not even a one-token request fits, or the prompt drafter does not.
    """
    choices = [each.choice for each in candidates]
    hardware = Hardware(candidates[0].settings, choices, on_failure)
    cards = [name for name in devices_of(choices) if name != "cpu"]
    for name in (choices[0].name, *cards):  # A missing card is reported before any model is downloaded.
        hardware.device(name)
    models = for_each_servable(candidates, _open)
    hardware.warm_ups += [each.warm_up_programs for each in models]
    for name in cards:  # Warming a card up takes host memory too, so the host is measured afterwards.
        hardware.budget(name)
    if len(models) == 1:
        return [_place(models[0], hardware, None)]
    alone = for_each_servable(models, lambda each: (each, _assemble(each, hardware, None)[1].pools))
    shared = SharedDevices(pool for _, pools in alone for pool in pools)
    return for_each_servable((each for each, _ in alone), lambda each: _place(each, hardware, shared))


def _open(candidate: Candidate) -> Opened:
    settings, choice = candidate.settings, candidate.choice
    return Opened(settings, choice, open_model(settings), open_drafter(settings, choice.name))


def _assemble(opened: Opened, hardware: Hardware, shared: SharedDevices | None) -> tuple[Placement, Assembly]:
    model, settings, choice = opened.model, opened.settings, opened.choice
    drafter = opened.calibrated.drafter if opened.calibrated else None
    trace = partial(log.info, model_name=name_of(settings)) if shared else log.info
    return assemble(model, drafter, settings, choice, hardware.budget, trace, time.monotonic, shared)


def _place(opened: Opened, hardware: Hardware, shared: SharedDevices | None) -> Prepared:
    """Calibrate a model's prompt drafter, place the model, and check that it fits and that its kernels are right."""
    model, settings, choice, calibrated = opened.model, opened.settings, opened.choice, opened.calibrated
    budget_for, on_failure = hardware.budget, hardware.on_failure
    if calibrated:
        drafter_tokenizer = tokenizer_of(calibrated.drafter)
        if not calibrated.heads:
            main = hardware.device(choice.name)
            calibrated = calibrate(calibrated.drafter, drafter_tokenizer, main, budget_for(choice.name))
    placement, assembly = _assemble(replace(opened, calibrated=calibrated), hardware, shared)

    def device_of(pool: MemoryPool) -> Device:
        if pool.ledger.device != "cpu" or choice.name == "cpu":
            return hardware.device(pool.ledger.device)
        # Looking up a few embeddings is not worth waking threads for.
        computes = any(group.role is not Role.EMBEDDING for group in pool.shard.weight_groups.values())
        return on_failure.enter_context(closing(CpuDevice(settings.threads if computes else 1, beside_card=True)))

    devices = list(map(device_of, assembly.pools))
    budgets = [budget_for(pool.ledger.device) for pool in assembly.pools]
    scorer = None
    if calibrated and (pool := assembly.scoring):
        pool.require_room()
        scorer = Scorer(pool, Runner(pool.partition, [pool], [devices[MAIN]]), drafter_tokenizer, calibrated.heads)
    encoder_runner = Runner(own.partition, [own], [devices[MAIN]]) if (own := assembly.encoding) else None
    prepared = Prepared(settings, choice, placement, budgets, assembly, devices, scorer, encoder_runner)
    _require_room(prepared, model)
    check_kernels(assembly, devices, settings)
    return prepared


def tokenizer_of(model: Model) -> Tokenizer:
    """Build the model's tokenizer, and check that its vocabulary is the size of the embedding table."""
    tokenizer = Tokenizer(model.file)
    if tokenizer.size != model.vocabulary_size:
        defect = f"it has {tokenizer.size} tokens, but embeddings for {model.vocabulary_size}"
        raise ModelFileError(model.file.path, defect)
    return tokenizer


def load_weights(prepared: Prepared, runner: Runner) -> None:
    """Lease and load the weights that are resident from start-up, and tune the kernels.

    Weights that start parked are read once for a checksum, so that a later change to their file is detected. But a
    whole model that starts parked is read only if the disk cache needs its checksum, since there may be many.
    """
    assembly = prepared.assembly
    assembly.lease_at_start(prepared.settings)
    groups = [pool.shard.weight_groups[index] for pool in assembly.pools for index in pool.unloaded]
    if assembly.parking.holds_target:
        with progress_bar(sum(group.tensor_bytes for group in groups), "loading") as advance:
            runner.load(advance)
    else:
        runner.allocate()  # The permanent buffers of a card that no earlier model uses.
    if assembly.parking.holds_target or prepared.settings.cache_dir:
        runner.checksum_parked()
    for other in prepared.other_runners:
        other.fill()
        other.checksum_parked()
    tune(assembly.partition, assembly.pools, prepared.devices, runner)


def tune(partition: Partition, pools: Sequence[MemoryPool], devices: Sequence[Device], runner: Runner) -> None:
    """Let each device choose its fastest kernel variants, from saved results or by timing them on the loaded weights.

    The CPU has nothing to choose. Scratch is leased for the timing and released afterwards, and it does not count
    towards the ledgers' peaks.
    """

    def programs(site: int, shape: Shape) -> list[Program]:
        return [each.program for each in partition.segments(shape) if each.site == site]

    def lend(site: int, shape: Shape) -> Bindings | None:
        pool = pools[site]
        pool.release_scratch()
        if pool.scratch_bytes(shape) > pool.ledger.free_bytes or not any(each.weights for each in pools):
            return None
        pool.lease_scratch(shape)
        runner.allocate()
        return runner.bindings(site)

    for site, device in enumerate(devices):
        ledger = pools[site].ledger.whole
        peak_bytes = ledger.peak_bytes
        try:
            device.tune(partial(programs, site), partial(lend, site))
        finally:
            pools[site].release_scratch()
            ledger.peak_bytes = peak_bytes  # The peak must be serving's, which `parkade plan` predicts.


def announce(prepared: Prepared, name: str) -> None:
    """Log what was loaded, and warn about settings that are lossy or have no effect."""
    settings, assembly = prepared.settings, prepared.assembly
    for budget in prepared.budgets:
        if budget.asked_bytes and budget.measured:
            sizes = map(format_bytes, (budget.asked_bytes, budget.measured.free_bytes, budget.nbytes))
            _warn("--memory is {}, but only {} are free, so the budget is {}".format(*sizes))
    for notice in prepared.placement.notices:
        _warn(notice)
    sites = sorted({MAIN, *prepared.placement.sites})
    shown = [site for site in sites if site == MAIN or prepared.placement.devices[site] != "cpu"]
    max_ctx, max_prompt_tokens = assembly.arrival.max_ctx, assembly.arrival.max_prompt_tokens()
    log.info(
        "loaded",
        model=name,
        device=" + ".join(prepared.devices[site].description for site in shown),
        why=prepared.choice.reason,
        placement=prepared.placement.describe(assembly.model),
        draft=assembly.draft_kind(settings),
        **({"images": assembly.model.encoder.file.path.name} if assembly.model.encoder else {}),
        weights=" + ".join(format_bytes(assembly.pools[site].tensor_bytes) for site in shown),
        budget=" + ".join(format_bytes(assembly.pools[site].ledger.budget_bytes) for site in shown),
        max_ctx=max_ctx,
        max_prompt_tokens=max_prompt_tokens,
    )
    if limit := assembly.draft_limit():
        log.info("notice", message=limit[1])
    if settings.prefill_compression == "always" and not settings.compresses:
        _warn("--prefill-compression changed nothing: there is no --prefill-drafter")
    if settings.lossy:
        log.warning("lossy", message="these settings change the model's answers", **settings.lossy)
    if advice := assembly.arrival.context_advice(min(settings.asked_context_tokens or max_ctx, max_ctx)):
        (log.warning if settings.asked_context_tokens else log.info)("notice", message=advice)
    if max_ctx > assembly.model.context_tokens:
        _warn(f"--max-ctx is past the model's own {assembly.model.context_tokens} tokens")
    if settings.fit_ctx and (prepared.choice.name == "cpu" or settings.placement_flags):
        why = "no card is in use" if prepared.choice.name == "cpu" else "other flags fix the placement"
        _warn(f"--fit-ctx changed nothing: {why}")
    if prepared.choice.name == "cpu" and settings.placement_flags and settings.n_gpu_layers != 0:
        _warn(f"{' and '.join(settings.placement_flags)} changed nothing: no card is in use")


def _warn(message: str) -> None:
    log.warning("notice", message=message)


def _require_room(prepared: Prepared, model: Model) -> None:
    """Raise NoRoom, with advice on what to change, unless a one-token request fits."""
    arrival, pools = prepared.assembly.arrival, prepared.assembly.pools
    if not (shortfall := arrival.shortfall(prompt_tokens=1, output_tokens=1)):
        return
    budget = next(budget for budget in prepared.budgets if budget.device == shortfall.device)
    # A --memory above what is free was cut to the free bytes less a margin, so a lower one can give a larger budget.
    verb = "lower" if budget.asked_bytes else "raise"
    fix = f"{verb} {memory_flag(arrival.shortfalls(1, 1), prepared.choice.name)}"
    if measured := budget.measured:
        free = f"{format_bytes(measured.free_bytes)} of {format_bytes(measured.total_bytes)} are free"
        last_resort = fix if shortfall.needed_bytes <= measured.free_bytes else "choose a smaller model"
        fix = f"only {free} on {shortfall.device}, so stop other programs that use it, or {last_resort}"
    elif budget.free_bytes is not None and shortfall.needed_bytes > budget.free_bytes:
        fix = f"only {format_bytes(budget.free_bytes)} are free on {shortfall.device}, so choose a smaller model"
    if prepared.choice.name != "cpu" and (flags := prepared.settings.placement_flags):
        fix += f", or leave out {' and '.join(flags)} so that Parkade places the model"
    if prepared.settings.override_tensor or len(prepared.choice.shares) > 1:
        fix += f", or change {'--override-tensor' if prepared.settings.override_tensor else '--tensor-split'}"
    raise NoRoom(
        f"{model.file.path}: even a short request needs {shortfall}: {fix}",
        {
            pool.ledger.device: pool.itemised(pool.cost(1, arrival.pages_for(1), pool.costliest(arrival.min_steps)))
            for pool in pools
        },
    )
