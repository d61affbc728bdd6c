"""The `Engine`: it loads a model, takes requests on the event loop, and runs the step loop in a thread beside it."""

import secrets
from array import array
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import anyio
import structlog
from anyio.abc import TaskGroup

from engine.backends.choice import choose_device
from engine.backends.runner import Runner
from engine.chat.chats import Chats
from engine.compression.compressor import Compressor
from engine.compression.policy import Policy
from engine.errors import BadRequest, DeviceLost, StartupError, Unserved
from engine.execution.encoding import ImageRunner
from engine.execution.executor import Executor
from engine.files.sampling import sampling_of
from engine.files.split import model_name
from engine.loading.names import for_each_servable, name_of
from engine.loading.startup import Candidate, Prepared, announce, load_weights, prepare, tokenizer_of
from engine.memory.answers import max_output_tokens, outlining_bytes, queued_bytes
from engine.memory.requests import Charge, RequestMemory, allowance_bytes
from engine.models.model import Model
from engine.models.pooled_model import PooledModel
from engine.prefixes.folder import CacheFolder
from engine.protocol.request import Report, Request
from engine.scheduling.job import Compression
from engine.serving.disk_cache import open_disk_cache
from engine.serving.embedder import Embedder
from engine.serving.loop import ModelQueue, StepLoop
from engine.serving.notifier import LoopNotifier
from engine.serving.reply import Reply
from engine.serving.status import Described, Status, take_status
from engine.settings import EngineSettings
from engine.speculation.choice import proposers_for
from engine.speculation.pace import Pace
from engine.speculation.speculator import Speculator
from engine.text import Tokenizer

if TYPE_CHECKING:
    from engine.images.prompts import ImagePrompts

log = structlog.get_logger()

TIMEOUT_RECHECK_S = 1

Task = Literal["generate", "embed", "rerank"]
_TASKS = {"generate": "generate text", "embed": "compute embeddings", "rerank": "rerank documents"}


class Engine:
    """A loaded model that serves requests. Make one with `load`, and call `generate` inside `running`.

    Models that were loaded together are each other's `peers`, and share one step loop. `running`, `drain`, `sleep` and
    `status` are about them all, whichever they are called on.
    """

    peers: Sequence[Self]  # In the order in which they were given, and with this one.
    request_memory: RequestMemory
    _loop: StepLoop
    _queue: ModelQueue
    _notifier: LoopNotifier
    _leaving: anyio.Lock
    _tasks: TaskGroup
    _outlining_thread: anyio.CapacityLimiter
    _compiling_threads: anyio.CapacityLimiter
    _checking_threads: anyio.CapacityLimiter
    device_lost: anyio.Event  # Once it is set, every request is refused, and only a new process can help.

    def __init__(self, prepared: Prepared, runner: Runner) -> None:
        settings, assembly, file = prepared.settings, prepared.assembly, prepared.assembly.model.file
        self.name = model_name(file.path) if settings.model.endswith(".gguf") else settings.model.removeprefix("hf:")
        self.tokenizer = tokenizer_of(assembly.model)
        self.reads_images = assembly.encoding is not None
        self.chats = Chats(file, self.tokenizer, settings, _image_prompts(assembly.model, self.tokenizer))
        self.template, self.model_sampling = self.chats.template, sampling_of(file)
        model = assembly.model
        self.task: Task = "generate" if not model.pooling else "rerank" if model.pooling == "rank" else "embed"
        self.max_ctx = assembly.arrival.max_ctx
        self.max_prompt_tokens = assembly.arrival.max_prompt_tokens()
        self._embedder = Embedder(model, self.tokenizer, self.max_ctx) if isinstance(model, PooledModel) else None
        self.settings, self.served_name, self._assembly = settings, name_of(settings), assembly
        self._runner, clock_s = runner, assembly.trace.clock_s
        proposers = proposers_for(runner, with_lookup=not settings.no_lookup)
        speculator = Speculator(proposers, Pace(), clock_s, log.error)
        encoding, encoder_runner = assembly.encoding, prepared.encoder_runner
        images = ImageRunner(encoding, encoder_runner) if encoding and encoder_runner else None
        self._executor = Executor(runner, speculator, assembly.ledgers, assembly.host, clock_s, images=images)
        self._runners = [runner, *prepared.other_runners]
        policy = Policy(assembly.arrival, settings.prefill_threshold)
        self._compressor = prepared.scorer and Compressor(prepared.scorer, self.tokenizer, policy, settings)
        self._replies: set[Reply] = set()

    @classmethod
    def load(cls, settings: EngineSettings, *others: EngineSettings) -> Self:
        """Find the model's files, fetching them if need be, and return an engine with the weights loaded.

        `others` are further models, whose engines are in `peers`. Those that do not fit start parked. The first model's
        `memory`, `threads`, `request_memory` and `sleep_idle_seconds` hold for all. This call blocks, and raises
        StartupError if a model cannot be served, unless it `is_optional`.
        """
        candidates = [Candidate(each, choose_device(each)) for each in (settings, *others)]
        choice = candidates[0].choice

        def build(prepared: Prepared) -> tuple[Prepared, Self]:
            assembly = prepared.assembly
            return prepared, cls(prepared, Runner(assembly.partition, assembly.pools, prepared.devices))

        with ExitStack() as on_failure:
            try:
                built: list[tuple[Prepared, Self]] = for_each_servable(prepare(candidates, on_failure), build)
                engines, folders = [engine for _, engine in built], dict[Path, CacheFolder]()
                for engine in reversed(engines):  # The first model to lease a device's permanent buffers releases them.
                    on_failure.callback(engine._runner.close)
                for prepared, engine in built:
                    load_weights(prepared, engine._runner)
                    open_disk_cache(prepared, folders)
            except MemoryError as error:
                cause = f"the memory of {' or '.join(choice.devices)} is not free ({error})"
                raise StartupError(f"{settings.model}: {cause}: stop other programs that use it") from error
            except DeviceLost as error:
                which = "a card" if choice.spare_cards or len(choice.cards) > 1 else choice.name
                raise StartupError(f"{which} failed while loading {settings.model}: {error}") from error
            on_failure.pop_all()
        reads_images = any(engine.reads_images for engine in engines)
        cls._join(engines, RequestMemory(allowance_bytes(settings, choice.name, reads_images=reads_images)))
        for prepared, engine in built:
            announce(prepared, engine.served_name if others else engine.name)
        return engines[0]

    @classmethod
    def _join(cls, engines: Sequence[Self], request_memory: RequestMemory) -> None:
        """Give the engines the one step loop and the one account of `--request-memory` that they share."""
        runners = [runner for engine in engines for runner in engine._runners]
        loop = StepLoop(
            [engine._assembly for engine in engines],
            [engine._executor for engine in engines],
            engines[0].settings.sleep_idle_seconds,
            lambda: sum(each.device_s for each in runners),
        )
        notifier, leaving = LoopNotifier(), anyio.Lock()
        for engine in engines:
            engine.peers, engine.request_memory = engines, request_memory
            engine._loop, engine._notifier, engine._leaving = loop, notifier, leaving
            engine._queue = ModelQueue(loop, engine._assembly.scheduler)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Run the step loop for the length of the block. Leaving it ends all open requests and frees the model."""
        device_lost, limiters = anyio.Event(), [anyio.CapacityLimiter(2) for _ in range(3)]
        # With a limiter of its own, so that no other work in threads can hold it up.
        in_thread = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(1))
        try:
            with self._notifier.delivering():
                async with anyio.create_task_group() as tasks:
                    for each in self.peers:
                        each._tasks, each.device_lost = tasks, device_lost
                        each._outlining_thread, each._compiling_threads, each._checking_threads = limiters
                    tasks.start_soon(in_thread, self._loop.run, partial(self._notifier.post, device_lost.set))
                    try:
                        yield self
                    finally:
                        self._loop.stop()
                        self._cut_short()
                        tasks.cancel_scope.cancel()  # The group still waits for the step thread.
        finally:
            for each in self.peers:
                each._assembly.release_idle()
                each._runner.close()

    @asynccontextmanager
    async def generate(self, request: Request, charge: Charge | None = None) -> AsyncIterator[Reply]:
        """Submit a request, and yield its reply once the memory for its first step is allocated.

        Leaving the block cancels any unfinished answers. Raises BadRequest or Unserved if the request is refused.
        `charge` is the share of `--request-memory` that the caller already holds for this request, if any.
        """
        with charge or Charge(self.request_memory, request.id) as charge:
            reply = await self._submit(request, charge)
            try:
                await reply.decided.wait()
                if not reply.promised:
                    reply.raise_if_unserved()
                yield reply
            finally:
                await self._leave(reply)

    def require(self, task: Task) -> None:
        """Raise BadRequest, saying what the model is for, unless that is `task`."""
        if task != self.task:
            raise BadRequest("model", f"{self.served_name} cannot {_TASKS[task]}: it is a model to {_TASKS[self.task]}")

    def embedder(self, task: Task) -> Embedder:
        """Return what makes the requests for `pool`. Raises BadRequest unless the model is for `task`."""
        self.require(task)
        assert self._embedder is not None
        return self._embedder

    async def pool(self, request: Request, charge: Charge | None = None) -> tuple[list["array[float]"], Report]:
        """Run a request from the `embedder`, and return each input's vector, or its score as a vector of one value.

        Raises BadRequest or Unserved if the request is refused or fails.
        """
        async with self.generate(request, charge) as reply:
            async for _ in reply:
                pass
            return [job.vector for job in reply.jobs if job.vector], reply.report()

    async def drain(self, seconds: float) -> None:
        """Shut down gracefully: refuse waiting and new requests, give running ones `seconds`, and then fail them.

        It returns once all have ended. The devices are then told to stop for good, so the engine cannot serve again.
        """
        self._loop.close(cut_short=False)
        with anyio.move_on_after(seconds):
            await self._wait_for_all()
        self._cut_short()
        await self._wait_for_all()

    async def sleep(self) -> None:
        """Wait until no request is running, park every model, and evict the cache from the devices.

        The next request loads the models again.
        """
        fell_asleep = anyio.Event()
        self._loop.sleep(partial(self._notifier.post, fell_asleep.set))
        await fell_asleep.wait()

    async def wake(self) -> None:
        """Load the parked model by running a one-token request. Raises Unserved if the memory is not free."""
        request = Request(id=f"wake-{secrets.token_hex(4)}", prompts=[[0]], max_tokens=1, cache_prompt=False)
        async with self.generate(replace(request, is_pooled=self.task != "generate")) as reply:
            async for _ in reply:
                pass

    def status(self) -> Status:
        models = [Described(each._assembly, each.name, each.served_name, each.settings.lossy) for each in self.peers]
        with self._loop.lock:
            return take_status(models, self._loop.work(), self.request_memory)

    async def _submit(self, request: Request, charge: Charge) -> Reply:
        """Check a request, add its host memory to `charge`, prepare its compression and grammar, and submit its jobs.

        The cheapest checks come first. `max_tokens` is lowered so that the output fits in half of `--request-memory`.
        It also starts the task that enforces the queue timeout and logs the summary.
        """
        if request.is_pooled != (self.task != "generate"):
            self.require("embed" if request.is_pooled else "generate")
        if self._embedder:
            charge.take(self._embedder.vector_bytes * len(request.prompts))
        if self.tokenizer.suppressed:
            request = replace(request, sampling=request.sampling.suppressing(self.tokenizer.suppressed))
        room_tokens = max_output_tokens(request, self.request_memory.limit_bytes)
        if room_tokens < min(request.max_tokens or self.max_ctx, self.max_ctx):
            request = replace(request, max_tokens=room_tokens)
        charge.take(queued_bytes(request))
        reply = Reply(
            request,
            self.tokenizer,
            self._assembly.trace.clock_s(),
            self._queue,
            self._notifier,
            charge,
            self._checking_threads,
        )
        compression = await self._begin_compression(request, charge)
        for job in reply.jobs:
            job.compressing, job.message_ends = compression, self.tokenizer.message_ends
        if request.images and self._passes_arrival(request):
            charge.take(request.images.decoding_bytes)
            await anyio.to_thread.run_sync(request.images.check, limiter=self._outlining_thread)
        if request.grammar and (compression or self._passes_arrival(request)):
            compile_grammar = partial(request.grammar.compile, charge, request.answers)
            await anyio.to_thread.run_sync(compile_grammar, limiter=self._compiling_threads)
        self._queue.submit(reply.jobs)
        self._replies.add(reply)
        until_over = ExitStack()  # A step in flight keeps the jobs after their client has left.
        until_over.enter_context(charge)
        self._tasks.start_soon(self._supervise, reply, until_over, name=request.id)
        return reply

    def _passes_arrival(self, request: Request) -> bool:
        """Whether the request's longest prompt fits the context, and would fit in memory if the request were alone.

        It refuses nothing itself, since the scheduler does that and traces it.
        """
        try:
            with self._loop.lock:
                self._assembly.arrival.with_images(request.images).grant(
                    max(map(len, request.prompts)), request.max_tokens
                )
        except Unserved:
            return False
        return True

    async def _begin_compression(self, request: Request, charge: Charge) -> Compression | None:
        if request.images and request.prefill_compression == "always":
            raise BadRequest("prefill_compression", "a prompt with images cannot be compressed")
        if (compressor := self._compressor) and not (request.is_pooled or request.images):

            def begin() -> Compression | None:
                with charge.working(outlining_bytes(request)):
                    compression = compressor.begin(request)
                charge.take(compression.held_bytes() if compression else 0)
                return compression

            return await anyio.to_thread.run_sync(begin, limiter=self._outlining_thread)
        if request.prefill_compression == "always":
            raise BadRequest("prefill_compression", "this server does not compress prompts: see --prefill-drafter")
        return None

    async def _supervise(self, reply: Reply, until_over: ExitStack) -> None:
        """Refuse a request if it is still queued after `--queue-timeout`, and in any case wait for it to end.

        Then log its summary and close `until_over`, which holds its share of `--request-memory`.
        """
        with anyio.move_on_after(self.settings.queue_timeout):
            await reply.decided.wait()
        while not reply.decided.is_set():  # It may be running now, and be preempted before its response begins.
            self._queue.time_out(reply.jobs)
            with anyio.move_on_after(TIMEOUT_RECHECK_S):
                await reply.decided.wait()
        await reply.over.wait()
        report = asdict(reply.report())
        if report["compression"]:
            del report["compression"]["kept"]  # The log holds no prompt text.
        why = reply.jobs[0].cache_use.ended_by
        if len(self.peers) > 1:
            report["model_name"] = self.served_name
        log.info("summary", request_id=reply.request_id, **report.pop("timings"), **report, cache_ended_by=why)
        self._replies.remove(reply)
        until_over.close()

    async def _leave(self, reply: Reply) -> None:
        """Cancel what is left of a request whose client is done with it.

        Each answer writes to the trace as it ends. So requests with several answers are cancelled one at a time, and
        the event loop serves other clients in between, even if a whole queue hangs up at once.
        """
        if len(reply.jobs) == 1 or reply.over.is_set():
            reply.cancel("client_left")
            return
        try:
            with anyio.CancelScope(shield=True):
                async with self._leaving:
                    reply.cancel("client_left")
        except BaseException:  # A shield does not stop asyncio's own cancellation.
            reply.cancel("client_left")
            raise

    def _cut_short(self) -> None:
        self._loop.close(cut_short=True)
        for each in self.peers:
            each._runner.abandon()  # A step can take minutes, and no one is left who wants it.

    async def _wait_for_all(self) -> None:
        for reply in [reply for each in self.peers for reply in each._replies]:
            await reply.over.wait()


def _image_prompts(model: Model, tokenizer: Tokenizer) -> "ImagePrompts | None":
    if model.encoder is None:
        return None
    from engine.images.prompts import ImagePrompts  # Pillow would stay in the memory of a server that reads only text.

    return ImagePrompts(model.encoder, tokenizer, is_bidirectional=model.has_bidirectional_images)
