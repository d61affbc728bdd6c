"""Bounds on connections. uvicorn's own limit answers in plain text, and it waits for a first request for ever."""

import asyncio
import resource
from contextlib import suppress

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from api.config.settings import Settings
from api.dialects.failures import Failure

_REFUSAL = "refusal"


def bounded_connection(settings: Settings) -> type[H11Protocol]:
    message = f"too many connections: {settings.max_connections} are open (--max-connections)"
    too_many = Failure(503, "server_busy", message, headers={"retry-after": "1", "connection": "close"})

    class Connection(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if len(self.connections) > settings.max_connections:
                self.app_state = {_REFUSAL: too_many}  # Its shape follows the path, so it waits for the request.
            self._expect_request()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._expect_request()

        def _expect_request(self) -> None:
            """Or a few clients that had gone silent would in time shut all others out."""
            if self.timeout_keep_alive_task is None and (self.cycle is None or self.cycle.response_complete):
                hang_up = self.timeout_keep_alive_handler
                self.timeout_keep_alive_task = self.loop.call_later(settings.send_timeout, hang_up)

    return Connection


def refusal_of_connection(scope: Scope) -> Failure | None:
    refusal: Failure | None = scope.get("state", {}).get(_REFUSAL)
    return refusal


def allow_open_files(max_connections: int) -> None:
    """The usual soft limit is 1,024, and a connection needs a descriptor even to be refused."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * max_connections if hard == resource.RLIM_INFINITY else min(4 * max_connections, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # The kernel may have a lower ceiling of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
