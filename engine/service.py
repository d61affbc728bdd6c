"""The engine on an event loop: a task for each request, and one more that runs their steps."""

import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import asdict
from typing import Self

import anyio
import structlog
from anyio.abc import TaskGroup

from engine.backends.choice import choose_device
from engine.chat.chats import Chats
from engine.compression.compressor import Compressor
from engine.compression.policy import Policy
from engine.errors import BadRequest, DeviceLost, StartupError, StateSpoiled
from engine.files.sampling import sampling_of
from engine.files.split import model_name
from engine.memory.transfer import Transfer
from engine.reply import Reply
from engine.request import Request
from engine.runner import Runner
from engine.scheduling.job import Compression, Step
from engine.settings import EngineSettings
from engine.speculation.choice import proposer_for
from engine.speculation.pace import Pace
from engine.speculation.speculator import Speculator
from engine.startup import Prepared, announce, load_weights, prepare, tokenizer_of
from engine.status import Status, take_status
from engine.stepper import Stepper
from engine.turns import Turns

log = structlog.get_logger()


class Engine:
    _tasks: TaskGroup
    _work_arrived: anyio.Event
    device_lost: anyio.Event  # Once it is set, every request is refused, and only a new process can help.

    def __init__(self, prepared: Prepared, runner: Runner) -> None:
        settings, parts, file = prepared.settings, prepared.parts, prepared.parts.model.file
        self.name = model_name(file.path) if settings.model.endswith(".gguf") else settings.model.removeprefix("hf:")
        self.tokenizer = tokenizer_of(parts.model)
        self.chats = Chats(file, self.tokenizer, settings)
        self.template, self.model_sampling = self.chats.template, sampling_of(file)
        self.max_ctx = parts.arrival.max_ctx
        self.max_prompt_tokens = parts.arrival.max_prompt_tokens()
        self._settings, self._parts, self._scheduler = settings, parts, parts.scheduler
        self._runner, clock_s = runner, parts.trace.clock_s
        stepper = Stepper(runner, Speculator(proposer_for(runner), Pace(), clock_s), clock_s)
        self._turns = Turns(runner, stepper, parts.host, clock_s)
        policy = Policy(parts.arrival, settings.prefill_threshold)
        self._compressor = prepared.scorer and Compressor(prepared.scorer, self.tokenizer, policy, settings)
        self._replies: set[Reply] = set()
        self._fell_asleep: anyio.Event | None = None  # While someone waits for it to.

    @classmethod
    def load(cls, settings: EngineSettings) -> Self:
        """Find the model, and make it resident. Blocks; raises StartupError."""
        choice = choose_device(settings)
        with ExitStack() as on_failure:
            try:
                prepared = prepare(settings, choice, on_failure)
                parts = prepared.parts
                runner = Runner(parts.division, parts.pools, prepared.devices)
                on_failure.callback(runner.close)
                engine = cls(prepared, runner)
                load_weights(prepared, runner)
            except MemoryError as error:
                cause = f"the memory of {' or '.join(choice.sites)} is not free ({error})"
                raise StartupError(f"{settings.model}: {cause}: stop other programs that use it") from error
            except DeviceLost as error:
                raise StartupError(f"{choice.name} failed while loading {settings.model}: {error}") from error
            on_failure.pop_all()
        announce(prepared, engine.name)
        return engine

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Serve for the length of the block. Leaving it ends whatever is still open, and frees the model."""
        self._work_arrived, self.device_lost = anyio.Event(), anyio.Event()
        self._outlining_thread = anyio.CapacityLimiter(2)
        try:
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(self._run_steps)
                try:
                    yield self
                finally:
                    self._cut_short()
                    self._tasks.cancel_scope.cancel()
        finally:
            self._parts.release_idle()
            self._runner.close()

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Reply]:
        """Wait until the request's memory is held, or raise BadRequest or Unserved. Leaving cancels what is left."""
        reply = Reply(request, self.tokenizer, self._parts.trace.clock_s(), self._scheduler.dismiss)
        compression = await self._begin_compression(request)
        for job in reply.jobs:
            job.compressing, job.message_ends = compression, self.tokenizer.end_tokens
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
            reply.cancel("client_left")

    async def drain(self, seconds: float) -> None:
        """Refuse what has not begun, give the rest this long to finish, and then end it with an error."""
        self._scheduler.close(cut_short=False)
        with anyio.move_on_after(seconds):
            await self._all_over()
        self._cut_short()
        await self._all_over()

    async def sleep(self) -> None:
        """As soon as there is nothing to do, park everything. The next request wakes it."""
        fell_asleep = self._fell_asleep = self._fell_asleep or anyio.Event()
        self._work_arrived.set()
        await fell_asleep.wait()

    async def wake(self) -> None:
        """It is a request like any other, and so raises Unserved if the memory is not free."""
        request = Request(id=f"wake-{secrets.token_hex(4)}", prompts=[[0]], max_tokens=1, cache_prompt=False)
        async with self.generate(request) as reply:
            async for _ in reply:
                pass

    def status(self) -> Status:
        return take_status(self._parts, self.name, self._settings.lossy)

    async def _begin_compression(self, request: Request) -> Compression | None:
        if self._compressor:
            return await anyio.to_thread.run_sync(self._compressor.begin, request, limiter=self._outlining_thread)
        if request.prefill_compression == "always":
            raise BadRequest("prefill_compression", "this server does not compress prompts: see --prefill-drafter")
        return None

    async def _see_through(self, reply: Reply) -> None:
        with anyio.move_on_after(self._settings.queue_timeout):
            await reply.decided.wait()
        self._scheduler.time_out(reply.jobs)
        await reply.over.wait()
        report = asdict(reply.report())
        if report["compression"]:
            del report["compression"]["kept"]  # The log holds no prompt text.
        why = reply.jobs[0].cache_ended_by
        log.info("summary", request_id=reply.request_id, **report.pop("timings"), **report, cache_ended_by=why)
        self._replies.remove(reply)

    async def _run_steps(self) -> None:
        device_thread = anyio.CapacityLimiter(1)  # Its own, so that no other work in threads can hold a step up.
        while True:
            if turn := self._scheduler.plan():
                await self._take_turn(turn, device_thread)
            elif cause := await self._idle():
                if turn := self._scheduler.plan_sleep(cause):
                    await self._take_turn(turn, device_thread)
                if self._fell_asleep:
                    self._fell_asleep.set()
                    self._fell_asleep = None

    async def _idle(self) -> str | None:
        """Wait for work. Returns why to sleep, if that comes first."""
        if self._fell_asleep:
            return "asked"
        self._work_arrived = anyio.Event()
        with anyio.move_on_after(None if self._parts.parking.is_asleep else self._settings.sleep_idle_seconds):
            await self._work_arrived.wait()
        return None if self._work_arrived.is_set() else "idle"

    async def _take_turn(self, turn: Step | Transfer, device_thread: anyio.CapacityLimiter) -> None:
        with anyio.CancelScope(shield=True):  # A turn always lands, or its leases could never return.
            await self._see_turn_through(turn, device_thread)
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _see_turn_through(self, turn: Step | Transfer, device_thread: anyio.CapacityLimiter) -> None:
        try:
            if not all(ledger.all_backed for ledger in self._parts.ledgers):
                await anyio.to_thread.run_sync(self._turns.back, turn, limiter=device_thread)
            self._scheduler.held()
            picks = await anyio.to_thread.run_sync(self._turns.run, turn, limiter=device_thread)
        except MemoryError as error:
            self._scheduler.starve(str(error), spoiled=isinstance(error, StateSpoiled))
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
