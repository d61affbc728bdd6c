"""What a server remembers of its own trace. It listens to the log, so the engine knows nothing of it."""

import structlog

from api.logs import Record
from api.monitor.journal import Journal
from api.monitor.metrics import Metrics

log = structlog.get_logger()


class Monitor:
    def __init__(self) -> None:
        self.journal, self.metrics = Journal(), Metrics()

    def hear(self, record: Record) -> None:
        if "request_id" not in record and "leased_bytes" not in record:  # Not part of the trace.
            return
        try:
            self.journal.add(record)
            self.metrics.count(record)
        except Exception:  # The caller is the scheduler, in the middle of a move.
            log.exception("monitor_failed")
