"""The routes that write answers, each in its dialect."""

from collections.abc import Callable

from starlette.routing import Route

from api.dialects.base import Served
from api.dialects.chat import CHAT
from api.dialects.completions import COMPLETIONS
from api.dialects.failures import Failure
from api.server.exchange import Exchange
from api.server.intake import Intake

DIALECTS = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETIONS}


def generation_routes(served: Served, intake: Intake) -> list[Route]:
    return [Route(path, Exchange(dialect, served, intake), methods=["POST"]) for path, dialect in DIALECTS.items()]


def error_body_at(path: str) -> Callable[[Failure], object]:
    """The shape of error that a client of this path can read."""
    return DIALECTS.get(path, CHAT).error_body
