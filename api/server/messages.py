"""HTTP messages in and out: bounded bodies, JSON responses, and the id that every reply carries."""

import secrets
from collections.abc import Callable

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.dialects.failures import Failure

MAX_BODY_BYTES = 8 * 2**20


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


def failure_response(failure: Failure, error_body: Callable[[Failure], object]) -> JsonResponse:
    return JsonResponse(error_body(failure), failure.status, failure.headers)


async def read_body(request: Request) -> bytes:
    """Starlette's own limit answers in plain text, which SDKs cannot show as an error."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")
    return bytes(body)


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
