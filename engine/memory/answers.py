"""Estimates the host memory that a request's prompts and answers use, so that it can be charged to the request."""

from engine.memory.requests import Charge
from engine.protocol.request import Request

_PROMPT_TOKEN_BYTES = 9  # One slot in a list. The integer objects are shared, or were charged with the request's body.
_OUTLINING_TOKEN_BYTES = 32
_ANSWER_BYTES = 6 * 2**10  # One answer's job, state machine and output parser.
_STOP_STRING_BYTES = 2**9
_OUTPUT_TOKEN_BYTES = 128  # The token, its count, and its text where the whole answer is sent at the end.
_EVENT_BYTES = 256  # An event, or one alternative's log-probability.
_STEP_BYTES = 2**14  # The charge is updated only when it is off by this much.
_MAX_UNREAD_WHEN_FULL_BYTES = 2**17


def queued_bytes(request: Request) -> int:
    """Estimate the host memory that the engine holds for a request before its first token."""
    answer_bytes = _ANSWER_BYTES + _STOP_STRING_BYTES * len(request.stop)
    return _PROMPT_TOKEN_BYTES * sum(map(len, request.prompts)) + request.answers * answer_bytes


def outlining_bytes(request: Request) -> int:
    """Estimate the host memory needed briefly to render and tokenise a prompt again, to find what compression may cut.

    It is 0 for a request that has no `source` to render the prompt from.
    """
    return _OUTLINING_TOKEN_BYTES * sum(map(len, request.prompts)) if request.source else 0


def max_output_tokens(request: Request, allowance_bytes: int) -> int:
    """Return how many tokens each answer may have, so that all the answers take at most half of `allowance_bytes`.

    `allowance_bytes` is the host memory that all requests may hold (`--request-memory`). The result is at least 1.
    """
    return max(allowance_bytes // 2 // (_OUTPUT_TOKEN_BYTES * max(request.answers, 1)), 1)


class OutputCharge:
    """Counts the host memory of generated tokens and unread events against `--request-memory`, as output grows.

    Output may exceed that limit, as long as the client keeps reading it.
    """

    def __init__(self, charge: Charge, top_logprobs: int | None) -> None:
        self._charge = charge
        self._event_bytes = _EVENT_BYTES * (1 if top_logprobs is None else 2 + top_logprobs)
        self._tokens = self._charged_bytes = 0

    def add_tokens(self, count: int, unread_events: int) -> bool:
        """Count the host memory of `count` more output tokens and the unread events. Return whether output may go on.

        It may not if all requests together hold more than `--request-memory`, and the events that this client has not
        read take more than 128 KiB.
        """
        self._tokens += count
        unread_bytes = unread_events * self._event_bytes
        change_bytes = self._tokens * _OUTPUT_TOKEN_BYTES + unread_bytes - self._charged_bytes
        if abs(change_bytes) >= _STEP_BYTES:
            self._charge.adjust(change_bytes)
            self._charged_bytes += change_bytes
        return unread_bytes <= _MAX_UNREAD_WHEN_FULL_BYTES or not self._charge.memory.is_overdrawn
