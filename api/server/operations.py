"""The routes that watch and manage a server."""

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from api.dialects import failures
from api.dialects.failures import Failure
from api.monitor import Monitor
from api.server.generation import error_body_at
from api.server.responses import JsonResponse, failure_response
from engine import BadRequest, Engine, Unserved


def operations_routes(engine: Engine, monitor: Monitor, stopping: anyio.Event) -> list[Route]:
    async def health(request: Request) -> Response:
        if stopping.is_set():
            return _refusal(request, Failure(503, "server_shutting_down", "the server is shutting down"))
        return JsonResponse({"status": "ok"})

    async def status(_: Request) -> Response:
        return JsonResponse(engine.status())

    async def metrics(_: Request) -> Response:
        return Response(monitor.metrics.exposition(engine.status()), media_type=monitor.metrics.MEDIA_TYPE)

    async def trace(request: Request) -> Response:
        try:
            after = int(request.query_params.get("after", 0))
        except ValueError:
            raise BadRequest("after", "after must be a whole number: the `last` of an earlier reply") from None
        return JsonResponse(monitor.journal.since(after))

    async def sleep(request: Request) -> Response:
        await engine.sleep()
        return await status(request)

    async def wake(request: Request) -> Response:
        try:
            await engine.wake()
        except Unserved as error:
            return _refusal(request, failures.unserved(error, "model"))
        return await status(request)

    return [
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", metrics),
        Route("/trace", trace),
        Route("/sleep", sleep, methods=["POST"]),
        Route("/wake", wake, methods=["POST"]),
    ]


def _refusal(request: Request, failure: Failure) -> Response:
    return failure_response(failure, error_body_at(request.scope["path"]))
