"""Takes bodies in, and parses and tokenises them off the event loop. No ledger covers this memory, so it is bounded."""

import traceback
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

MAX_BODY_BYTES = 8 * 2**20  # Starlette's own limit answers in plain text, which SDKs cannot show as an error.
_SMALL_BODY_BYTES = 2**19

Parsed = TypeVar("Parsed")


class Intake:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        # Large bodies take turns, and meanwhile wait in their senders' memory. So a worker is always left for the rest.
        self._large_turn = anyio.Lock()
        self._workers = anyio.CapacityLimiter(2)

    async def parse(self, request: Request, parser: Callable[[bytes], Parsed]) -> Parsed:
        try:
            return await self._parse(request, parser)
        except Exception as error:
            # An exception from a thread sits in a cycle, and would keep the body until a full garbage collection.
            traceback.clear_frames(error.__traceback__)
            raise

    async def _parse(self, request: Request, parser: Callable[[bytes], Parsed]) -> Parsed:
        chunks = request.stream()
        body = await self._read(chunks, b"", _SMALL_BODY_BYTES)
        if len(body) <= _SMALL_BODY_BYTES:
            return await anyio.to_thread.run_sync(parser, body, limiter=self._workers)
        async with self._large_turn:
            body = await self._read(chunks, body, MAX_BODY_BYTES)
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")
            return await anyio.to_thread.run_sync(parser, body, limiter=self._workers)

    async def _read(self, chunks: AsyncIterator[bytes], start: bytes, most_bytes: int) -> bytes:
        """Read on from `start` to the end, or to just past `most_bytes`."""
        body = bytearray(start)
        with anyio.move_on_after(self._timeout_s):
            async for chunk in chunks:
                body += chunk
                if len(body) > most_bytes:
                    break
            return bytes(body)
        raise HTTPException(408, f"the body took more than {self._timeout_s:g} s to arrive (--send-timeout)")
