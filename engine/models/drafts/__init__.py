"""Defines the draft models that propose tokens for speculative decoding. A draft's file determines its kind."""

from collections.abc import Callable
from functools import partial

from engine.errors import StartupError
from engine.files import ModelFile
from engine.files.drafts import ARCHITECTURE, BlockDraftFile, open_draft
from engine.models.decoder import Decoder
from engine.models.drafts.assistant import ASSISTANT, AssistantDraft
from engine.models.drafts.base import Draft
from engine.models.drafts.block import BlockDraft
from engine.models.drafts.deepseek import DeepSeekBlockDraft, DeepSeekMtp
from engine.models.drafts.mtp import HiddenStateDraft, MtpDraft, has_mtp_block
from engine.models.drafts.small import SmallDraft
from engine.models.layout import ModelLayout
from engine.models.support import check_layers
from engine.settings import MTP, EngineSettings

__all__ = [
    "AssistantDraft",
    "BlockDraft",
    "Draft",
    "HiddenStateDraft",
    "MtpDraft",
    "SmallDraft",
    "check_draft",
    "draft_taker",
    "has_mtp_block",
    "take_mtp",
]


def draft_taker(settings: EngineSettings) -> Callable[[ModelLayout, Decoder], Draft] | None:
    """Return a function that builds the configured draft from the target's layout and decoder.

    The result is None if the settings name no draft model. The draft's file is opened, and downloaded if necessary.
    `--draft-rope-base` or `--draft-window` with a draft model other than DFlash or DSpark raises a StartupError.
    """
    if not settings.has_draft_model:
        return None
    file = None if settings.draft == MTP else open_draft(settings.draft, check_draft)
    if isinstance(file, BlockDraftFile):
        kind = DeepSeekBlockDraft if file.integer(f"{ARCHITECTURE}.hyper_connection.count", 0) else BlockDraft
        return partial(kind, file.overridden(settings.draft_rope_base, settings.draft_window))
    if (settings.draft_rope_base, settings.draft_window) != (None, None):
        raise StartupError(
            f"--draft-rope-base and --draft-window are for DFlash and DSpark, and {settings.draft} is neither"
        )
    if file is None:
        return take_mtp
    return partial(AssistantDraft if _is_assistant(file) else SmallDraft, file)


def check_draft(file: ModelFile) -> None:
    """Raise a ModelFileError if a small model cannot be run. An assistant can only be checked beside its target."""
    if not _is_assistant(file):
        check_layers(file)


def _is_assistant(file: ModelFile) -> bool:
    return file.text("general.architecture") == ASSISTANT


def take_mtp(target_layout: ModelLayout, target: Decoder) -> Draft:
    return (DeepSeekMtp if target_layout.architecture == "deepseek4" else MtpDraft)(target_layout, target)
