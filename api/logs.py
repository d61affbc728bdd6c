"""Sends every log line, our own and the libraries', to standard error in one format."""

import json
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from threading import RLock
from typing import Any, Literal

import structlog
from structlog.typing import EventDict, Processor

Record = Mapping[str, Any]  # One event, with its name under `event`.


class _StandardError:
    lock = RLock()  # Text streams are not safe to share among threads.

    def write(self, line: str) -> None:
        with self.lock, suppress(OSError):  # A closed pipe or a full disk must not end anyone's answer.
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = write


def configure_logs(log_format: Literal["console", "json"], listener: Callable[[Record], None] | None = None) -> None:
    """`listener` hears each of our own events as it is logged."""

    def tell(_logger: object, _level: str, record: EventDict) -> EventDict:
        if listener:
            listener(record)
        return record

    stamps: list[Processor] = [structlog.processors.add_log_level]
    if log_format == "json":
        stamps.append(structlog.processors.TimeStamper(fmt="iso"))
        rendering: list[Processor] = [
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(json.dumps, default=str),
        ]
    else:
        stamps.append(structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False))
        rendering = [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                sort_keys=False,
                pad_event_to=12,
                exception_formatter=structlog.dev.plain_traceback,  # The default prints locals, prompts among them.
            )
        ]
    structlog.configure(
        processors=[tell, *stamps, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *names: _StandardError(),
        cache_logger_on_first_use=True,
    )

    handler = logging.StreamHandler(sys.stderr)
    handler.lock = _StandardError.lock
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
