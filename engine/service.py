"""The engine on an event loop: a task for each request, and one more that runs their steps."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import asdict
from typing import Self

import anyio
import structlog
from anyio.abc import TaskGroup

from engine.assembly import Assembly
from engine.backends.choice import choose_device, open_device
from engine.backends.device import Device
from engine.errors import DeviceLost, ModelFileError, StartupError
from engine.files import ModelFile, locate
from engine.memory.budget import budget_bytes, default_budget_bytes
from engine.memory.ledger import Ledger
from engine.models.model import Model
from engine.programs.program import Shape
from engine.reply import Reply
from engine.request import Request
from engine.runner import Runner
from engine.scheduling.job import Exit, Step
from engine.settings import EngineSettings
from engine.status import Status, take_status
from engine.text import ChatTemplate, Tokenizer
from engine.units import format_bytes
from statemachine import Event

log = structlog.get_logger()

WARM_UP_ROWS = (1, 2, 4, 16, 32, 256)  # Between them, these reach every kernel that a model can use.


class Engine:
    _tasks: TaskGroup
    _work_arrived: anyio.Event
    device_lost: anyio.Event  # Once it is set, every request is refused, and only a new process can help.

    def __init__(self, settings: EngineSettings, parts: Assembly, device: Device) -> None:
        file = parts.model.file
        self.name = file.path.stem if settings.model.endswith(".gguf") else settings.model.removeprefix("hf:")
        self.tokenizer = Tokenizer(file)
        if self.tokenizer.size != parts.model.vocabulary_size:
            defect = f"it has {self.tokenizer.size} tokens, but embeddings for {parts.model.vocabulary_size}"
            raise ModelFileError(file.path, defect)
        self.template = ChatTemplate(file, self.tokenizer)
        self.max_ctx = parts.arrival.max_ctx
        self.max_prompt_tokens = parts.arrival.max_prompt_tokens()
        self._settings, self._parts, self._scheduler = settings, parts, parts.scheduler
        self._runner = Runner(parts.model, parts.pool, device)
        self._replies: set[Reply] = set()

    @classmethod
    def load(cls, settings: EngineSettings) -> Self:
        """Find the model, and make it resident. Blocks; raises StartupError."""
        choice = choose_device(settings)
        with ExitStack() as on_failure:
            try:
                device = on_failure.enter_context(closing(open_device(choice, settings)))
                model = Model(ModelFile(locate(settings.model, settings.convert_to)))
                device.warm_up(model.program(Shape(rows, rows)) for rows in WARM_UP_ROWS)
                capacity = device.capacity()
                asked = budget_bytes(settings, choice.name, lambda: capacity)
                # People give a card's nominal size. Taken at its word, it would admit answers that cannot be finished.
                budget = asked if asked <= capacity.free_bytes else default_budget_bytes(choice.name, capacity)
                ledger = Ledger(choice.name, budget, device.footprint.granule_bytes)
                parts = Assembly(model, ledger, device.footprint, settings, log.info, time.monotonic)
                parts.require_room(None if settings.memory and budget == asked else capacity)
                engine = cls(settings, parts, device)
                on_failure.callback(parts.pool.release_standing)
                engine._runner.load()
            except MemoryError as error:
                cause = f"the memory of {choice.name} is not free ({error})"
                raise StartupError(f"{settings.model}: {cause}: stop other programs that use it") from error
            except DeviceLost as error:
                raise StartupError(f"{choice.name} failed while loading {settings.model}: {error}") from error
            on_failure.pop_all()
        if budget != asked:
            sizes = [format_bytes(nbytes) for nbytes in (asked, capacity.free_bytes, budget)]
            log.warning("notice", message="--memory is {}, but only {} are free, so the budget is {}".format(*sizes))
        engine._announce(device, choice.reason)
        return engine

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Serve for the length of the block. Leaving it ends whatever is still open, and frees the model."""
        self._work_arrived, self.device_lost = anyio.Event(), anyio.Event()
        try:
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(self._run_steps)
                try:
                    yield self
                finally:
                    self._cut_short()
                    self._tasks.cancel_scope.cancel()
        finally:
            self._runner.close()

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Reply]:
        """Wait until the request's memory is held, or raise BadRequest or Unserved. Leaving cancels what is left."""
        reply = Reply(request, self.tokenizer, self._parts.trace.clock_s())
        self._scheduler.submit(reply.jobs)
        self._replies.add(reply)
        self._tasks.start_soon(self._see_through, reply, name=request.id)
        self._work_arrived.set()
        try:
            await reply.decided.wait()
            if not reply.promised:
                reply.raise_if_unserved()
            yield reply
        finally:
            for job in reply.jobs:
                self._scheduler.dismiss(job, Exit(Event.CANCELLED, "client_left"))

    async def drain(self, seconds: float) -> None:
        """Refuse what has not begun, give the rest this long to finish, and then end it with an error."""
        self._scheduler.close(cut_short=False)
        with anyio.move_on_after(seconds):
            await self._all_over()
        self._cut_short()
        await self._all_over()

    def status(self) -> Status:
        return take_status(self._parts, self.name)

    async def _see_through(self, reply: Reply) -> None:
        with anyio.move_on_after(self._settings.queue_timeout):
            await reply.decided.wait()
        self._scheduler.time_out(reply.jobs)
        await reply.over.wait()
        report = asdict(reply.report())
        log.info("summary", request_id=reply.request_id, **report.pop("timings"), **report)
        self._replies.remove(reply)

    async def _run_steps(self) -> None:
        device_thread = anyio.CapacityLimiter(1)  # Its own, so that no other work in threads can hold a step up.
        while True:
            if step := self._scheduler.plan():
                with anyio.CancelScope(shield=True):  # A turn always lands, or its leases could never return.
                    await self._take_turn(step, device_thread)
                await anyio.lowlevel.checkpoint_if_cancelled()
            else:
                self._work_arrived = anyio.Event()
                await self._work_arrived.wait()

    async def _take_turn(self, step: Step, device_thread: anyio.CapacityLimiter) -> None:
        try:
            if not self._parts.ledger.all_backed:
                await anyio.to_thread.run_sync(self._runner.back, limiter=device_thread)
            self._scheduler.held()
            picks = await anyio.to_thread.run_sync(self._runner.run, step, limiter=device_thread)
        except MemoryError as error:
            self._scheduler.starve(str(error))
        except InterruptedError:
            self._scheduler.fault()
        except DeviceLost as error:
            log.error("device_lost", message=str(error))
            self._scheduler.fault(fatal=True)
            self.device_lost.set()
        except Exception:
            log.exception("fault")
            self._scheduler.fault()
        else:
            self._scheduler.land(picks)

    def _cut_short(self) -> None:
        self._scheduler.close(cut_short=True)
        self._runner.abandon()  # A step can take minutes, and no one is left who wants it.

    async def _all_over(self) -> None:
        for reply in list(self._replies):
            await reply.over.wait()

    def _announce(self, device: Device, why_this_device: str) -> None:
        parts = self._parts
        log.info(
            "loaded",
            model=self.name,
            device=device.description,
            why=why_this_device,
            weights=format_bytes(parts.pool.weight_bytes),
            budget=format_bytes(parts.ledger.budget_bytes),
            max_ctx=self.max_ctx,
            max_prompt_tokens=self.max_prompt_tokens,
        )
        if self.max_prompt_tokens < self.max_ctx:
            advice = "memory is tighter than the context limit; with --max-ctx fit, coding agents learn to shorten"
            log.info("notice", message=f"{advice} their history in time")
        if self.max_ctx > parts.model.context_tokens:
            log.warning("notice", message=f"--max-ctx is past the model's own {parts.model.context_tokens} tokens")
