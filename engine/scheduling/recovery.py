"""Decides which jobs are preempted or ended after a failure, and with what error."""

from engine.errors import Trouble, Unserved
from engine.memory.transfer import Transfer
from engine.scheduling.admission import next_to_preempt
from engine.scheduling.job import Exit, Step
from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.shortage import Shortage
from statemachine import Event

MEMORY_RETRY_AFTER_S = 10


def after_refusal(lifecycle: Lifecycle, shortage: Shortage, detail: str, *, spoiled: bool) -> None:
    """Make room after the system has refused memory that the ledger had granted to the action in flight.

    A transfer is ended, and that is all unless a job needs it. A step is first retried at its smallest. If that is
    refused too, a job is preempted: the newest whose request has another one running, or else the newest of all. Its
    request is ended instead, with `detail` in the error, if the job runs alone, or if its response has not begun and
    other requests are running.

    `spoiled` means that the failed step has advanced recurrent state, so every job is preempted to prefill again.
    """
    if isinstance(transfer := lifecycle.in_flight, Transfer):
        transfer.end()
        if not transfer.is_needed:
            return
    running = lifecycle.running
    youngest, was_starved = next_to_preempt(running), shortage.is_active
    shortage.note_refusal(lost_work=spoiled)
    others = [job for job in running if job.owner is not youngest.owner]
    if not was_starved or youngest.exit is not None:
        pass  # A smaller step may fit, or the memory that is about to be released may be enough.
    elif len(running) > 1 and (youngest.owner.promised or not others):
        lifecycle.preempt(youngest, Trouble.MEMORY_TAKEN)
    else:
        message = f"another program has taken memory that this request needs: {detail}"
        error = Unserved(Trouble.MEMORY_TAKEN, message, retry_after_s=MEMORY_RETRY_AFTER_S)
        lifecycle.end_request(youngest.owner, error)
    if spoiled:
        for job in running:
            job.sequence.is_intact = False
            if job.exit is None:
                lifecycle.preempt(job, Trouble.MEMORY_TAKEN)


def after_fault(lifecycle: Lifecycle, *, fatal: bool) -> None:
    """Fail the jobs of the step in flight, or end the transfer in flight and fail any job that needed it.

    If `fatal`, fail instead every job whose response has begun.
    """
    if isinstance(action := lifecycle.in_flight, Step):
        harmed = [*action.rows, *filter(None, [action.scoring, action.encoding and action.encoding[0]])]
    else:
        assert action is not None
        action.end()
        harmed = [job for job in lifecycle.running if action.is_needed and job.sequence.awaits is action]
    error = _device_failed()
    for job in [*lifecycle.running, *lifecycle.waiting] if fatal else harmed:
        if job.admitted:
            job.admitted.is_intact = False
        if job.owner.promised or not fatal:
            lifecycle.dismiss(job, Exit(Event.FAILED, error.trouble, error))


def after_device_lost_elsewhere(lifecycle: Lifecycle) -> None:
    """Fail the running jobs whose response has begun, because another model's action has lost a device."""
    for job in lifecycle.running:
        job.sequence.is_intact = False
        if job.owner.promised:
            lifecycle.dismiss(job, Exit(Event.FAILED, Trouble.FAULT, _device_failed()))


def error_for(failure: Exception) -> Unserved:
    """Return the error that a client gets for an exception in its own request's grammar, parser or compression.

    An Unserved is kept, a MemoryError tells the client to retry, and anything else is reported as a bug.
    """
    if isinstance(failure, Unserved):
        return failure.with_traceback(None)
    if isinstance(failure, MemoryError):
        message = "the host had no memory left for this request"
        return Unserved(Trouble.MEMORY_TAKEN, message, retry_after_s=MEMORY_RETRY_AFTER_S)
    return Unserved(Trouble.INTERNAL, "the server hit a bug in this request; its log has the details")


def _device_failed() -> Unserved:
    return Unserved(Trouble.FAULT, "the device failed during this request; the server's log has the cause")
