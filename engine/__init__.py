"""Parkade's engine: from a model file to a stream of text, inside a memory budget. It knows nothing of HTTP."""

from engine.errors import BadRequest, ModelFileError, NoRoom, StartupError, Trouble, Unserved
from engine.planning import Phase, Plan, plan
from engine.reply import Reply
from engine.request import Delta, Event, Finish, Logprob, Report, Request, Sampling, Timings
from engine.service import Engine
from engine.settings import EngineSettings, MemoryLimit
from engine.status import Status
from engine.units import format_bytes

__all__ = [
    "BadRequest",
    "Delta",
    "Engine",
    "EngineSettings",
    "Event",
    "Finish",
    "Logprob",
    "MemoryLimit",
    "ModelFileError",
    "NoRoom",
    "Phase",
    "Plan",
    "Reply",
    "Report",
    "Request",
    "Sampling",
    "StartupError",
    "Status",
    "Timings",
    "Trouble",
    "Unserved",
    "format_bytes",
    "plan",
]
