"""Decides whether a file's own MTP block is worth its memory, when no draft was asked for."""

from engine.loading.placement import AGENT_TOKENS, WHOLE_MODEL_TOKENS, Placement
from engine.models.layout import Role
from engine.models.model import Model
from engine.scheduling.arrival import ASSURED_OUTPUT_TOKENS
from engine.settings import EngineSettings

KEPT_CONTEXT_SHARE = 0.9


def why_not_mtp(
    model: Model,
    placement: Placement,
    settings: EngineSettings,
    *,
    plain_tokens: int,
    drafted_tokens: int,
    depth_tokens: int,
) -> str | None:
    """Return the reason to leave the MTP block unused, or None if it should be used.

    `plain_tokens` and `drafted_tokens` are the longest contexts that memory holds without the block and with it, and
    `depth_tokens` is the longest at which it can still draft. It may cost a tenth of the context, but none of the
    first 32K tokens, and none of a length that the user asked for.
    """
    experts = (group for group in model.weight_groups if group.role is Role.EXPERTS)
    if placement.devices[0] != "cpu" and any(placement.devices[placement.site_of(each)] == "cpu" for each in experts):
        return "with experts on the host, each drafted token would read its own"

    max_ctx = settings.max_ctx if isinstance(settings.max_ctx, int) else model.context_tokens
    usable_tokens = min(plain_tokens, max_ctx)
    wanted_tokens = max(
        settings.asked_context_tokens or 0, AGENT_TOKENS + ASSURED_OUTPUT_TOKENS, KEPT_CONTEXT_SHARE * usable_tokens
    )
    if drafted_tokens < min(usable_tokens, wanted_tokens):
        return f"it would shorten the context that fits from {usable_tokens:,} tokens to {drafted_tokens:,}"
    if depth_tokens < max(min(usable_tokens // 2, WHOLE_MODEL_TOKENS), 1):
        return f"it would be parked beyond {depth_tokens:,} tokens"
    return None
