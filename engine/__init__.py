"""Parkade's engine, which loads a model file and generates text within a memory budget. It knows nothing of HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING

from engine.errors import BadRequest, ModelFileError, NoRoom, StartupError, Trouble, Unserved
from engine.loading.names import name_of
from engine.loading.planning import Phase, Plan, plan
from engine.loading.planning_several import SharedPlan, plan_several
from engine.protocol.conversation import Chat, Image, Message, PastCall, TextGrammar, Tool
from engine.protocol.request import (
    CallArguments,
    CallStart,
    CompressionUse,
    Delta,
    DraftUse,
    Event,
    Finish,
    Logprob,
    Report,
    Request,
    Sampling,
    Source,
    Thought,
    Timings,
)
from engine.serving.status import Status
from engine.settings import (
    DRAFT_WORDS,
    MAX_TAIL_TOKENS,
    MOST_DRAFT_TOKENS,
    CacheTypeName,
    EngineSettings,
    MemoryLimit,
    TensorOverride,
)
from engine.units import format_bytes

if TYPE_CHECKING:
    from engine.serving.embedder import Embedder, Inputs, Truncation
    from engine.serving.reply import Reply
    from engine.serving.service import Engine

__all__ = [
    "DRAFT_WORDS",
    "MAX_TAIL_TOKENS",
    "MOST_DRAFT_TOKENS",
    "BadRequest",
    "CacheTypeName",
    "CallArguments",
    "CallStart",
    "Chat",
    "CompressionUse",
    "Delta",
    "DraftUse",
    "Embedder",
    "Engine",
    "EngineSettings",
    "Event",
    "Finish",
    "Image",
    "Inputs",
    "Logprob",
    "MemoryLimit",
    "Message",
    "ModelFileError",
    "NoRoom",
    "PastCall",
    "Phase",
    "Plan",
    "Reply",
    "Report",
    "Request",
    "Sampling",
    "SharedPlan",
    "Source",
    "StartupError",
    "Status",
    "TensorOverride",
    "TextGrammar",
    "Thought",
    "Timings",
    "Tool",
    "Trouble",
    "Truncation",
    "Unserved",
    "format_bytes",
    "name_of",
    "plan",
    "plan_several",
]


def __getattr__(name: str) -> object:
    """Import `Engine`, `Reply` and the classes for embedding on first use.

    They pull in the event loop, tokenizers and templates, which would slow down `parkade plan`.
    """
    if name in ("Engine", "Reply"):
        return getattr(import_module("engine.serving.service"), name)
    if name in ("Embedder", "Inputs", "Truncation"):
        return getattr(import_module("engine.serving.embedder"), name)
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
