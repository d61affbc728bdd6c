"""Handles one generation request in any dialect, from its body to its response. A disconnect cancels the request."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import anyio
import structlog
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from api.dialects import failures
from api.dialects.base import Call, Dialect, Served, Writer
from api.dialects.failures import Failure
from api.server.callers import served_to
from api.server.event_buffer import EventBuffer, prompt_logprobs_bytes
from api.server.intake import Intake, charge_of
from api.server.responses import JsonResponse, failure_response
from engine import BadRequest, Engine, Reply, Unserved
from engine.memory.requests import Charge

log = structlog.get_logger()

MAX_EVENTS_PER_WRITE = 16  # A write costs more than making an event, so a step's accepted tokens share one.


@dataclass(frozen=True)
class Exchange:
    """The ASGI endpoint of one generation route: it parses a request, runs it, and sends the reply whole or streamed.

    It is raw ASGI because a handler that returned a stream could not keep the engine's reply open in a `with` block.
    """

    dialect: Dialect
    served: Served
    intake: Intake

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def read(body: bytes) -> tuple[Engine, Call]:
            chosen = served_to(scope, self.served, body)
            chosen.engine.require("generate")
            return chosen.engine, self.dialect.read(body, scope["request_id"], chosen)

        try:
            engine, call = await self.intake.parse(Request(scope, receive), read)
        except BadRequest as error:
            await self._failure(self.dialect.refusal(error))(scope, receive, send)
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_disconnect, receive, tasks.cancel_scope)
            await self._answer(engine, call, scope, send)
            tasks.cancel_scope.cancel()

    async def _answer(self, engine: Engine, call: Call, scope: Scope, send: Send) -> None:
        charge = charge_of(scope)
        try:
            if not call.stream and (held_bytes := prompt_logprobs_bytes(call.request)):
                charge.check_could_take(held_bytes)  # Now, and not after most of the prompt has been read.
            async with engine.generate(call.request, charge) as reply:
                # The request's memory is allocated, so it can no longer be refused and headers may be sent.
                response = (
                    self._stream(call.writer, reply) if call.stream else await self._whole(call.writer, reply, charge)
                )
                await response(scope, _never_receive, send)
                return
        except SendTimeoutError:
            log.warning("client_stalled", request_id=call.request.id, waited_s=self.served.settings.send_timeout)
            return
        except BadRequest as error:
            failure = self.dialect.refusal(error)
        except Unserved as error:
            failure = failures.unserved(error, self.dialect.prompt_field)
        await self._failure(failure)(scope, _never_receive, send)

    async def _whole(self, writer: Writer, reply: Reply, charge: Charge) -> Response:
        buffer = EventBuffer(charge)
        async for event in reply:
            buffer.add(event)
        report = reply.report()

        def write() -> Response:
            return JsonResponse(writer.whole(buffer.events, report))

        return await self.intake.in_worker(write) if buffer.is_slow_to_write else write()

    def _stream(self, writer: Writer, reply: Reply) -> Response:
        frames = self._frames(writer, reply)
        return EventSourceResponse(frames, ping=0, sep="\n", send_timeout=self.served.settings.send_timeout)

    async def _frames(self, writer: Writer, reply: Reply) -> AsyncIterator[bytes]:
        """Yield the reply's server-sent events, with heartbeats during silence.

        The SDKs take a stream that simply ends for a success, so an error is yielded as a last event, and not raised.
        """
        frame = b""  # What is yet to be sent.
        try:
            frame = writer.opening(reply.report())
            while True:
                if frame:
                    yield frame
                    frame = b""
                with anyio.move_on_after(self.served.settings.heartbeat_interval) as silence:
                    while not (frame := writer.event(await reply.receive())):
                        pass  # A writer may hold events back, and the client hears nothing meanwhile.
                if silence.cancelled_caught:
                    frame = writer.heartbeat()
                for event in reply.receive_ready(MAX_EVENTS_PER_WRITE - 1):
                    frame += writer.event(event)
        except anyio.EndOfStream:
            yield writer.closing(reply.report())
        except Unserved as error:
            yield frame + writer.failure(failures.unserved(error, self.dialect.prompt_field))
        except Exception:
            log.exception("stream_failed")
            yield frame + writer.failure(replace(failures.INTERNAL_ERROR, report=reply.report()))

    def _failure(self, failure: Failure) -> Response:
        return failure_response(failure, self.dialect.error_body)


async def cancel_on_disconnect(receive: Receive, work: anyio.CancelScope) -> None:
    """Cancel `work` when the client disconnects. uvicorn only reports a disconnect, and does not cancel handlers."""
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _never_receive() -> Message:
    """Wait forever. Responses get this in place of the ASGI `receive`, which allows only one listener."""
    while True:
        await anyio.sleep_forever()
