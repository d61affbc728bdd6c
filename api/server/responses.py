"""JSON responses, and the id that every response carries."""

import secrets
from collections.abc import Callable

import msgspec
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.dialects.failures import Failure


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


def failure_response(failure: Failure, error_body: Callable[[Failure], object]) -> JsonResponse:
    return JsonResponse(error_body(failure), failure.status, failure.headers)


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Ids are always our own, never a client's, so that each names one request in the trace."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["request_id"] = secrets.token_hex(8)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await app(scope, receive, send_with_id)

    return identified
