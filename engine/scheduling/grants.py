"""Sets what a job is granted of what it asked for: its output limit and its draft width. It also traces clamps."""

from collections.abc import Sequence

from engine.errors import Unserved
from engine.protocol.request import DraftUse
from engine.scheduling.arrival import Arrival
from engine.scheduling.job import Job, Step
from engine.scheduling.planner import StepPlanner
from engine.scheduling.trace import Trace
from engine.settings import EngineSettings
from statemachine import State


class Grants:
    """Writes into each job the limits that `Arrival` and `StepPlanner` find for it."""

    def __init__(self, arrival: Arrival, planner: StepPlanner, settings: EngineSettings, trace: Trace) -> None:
        self._arrival, self._planner, self._settings, self._trace = arrival, planner, settings, trace
        self._clamps: dict[str, int] = {}  # Those of the last step, so that only changes are traced.

    def on_arrival(self, job: Job) -> None:
        """Set a new job's output limit, draft width and use of the cache. Raises Unserved if it can never be served."""
        job.reads_whole = self._arrival.reads_whole
        job.uses_cache &= not (self._settings.no_prefix_cache or job.reads_whole)
        self._grant_output(job)
        speculates = self._settings.speculates
        default_width = self._settings.draft_width if speculates else 0
        requested = default_width if job.draft_budget is None else job.draft_budget
        job.draft = DraftUse(requested, requested if speculates else 0)
        job.may_widen = job.draft_budget is None and self._settings.budget is None

    def switch_if_compressed(self, job: Job) -> None:
        """Switch a job to its prompt if compression has finished. If that is too long, compression gets the error."""
        if (compression := job.compressing) and compression.prompt:
            try:
                self._grant_output(job)
            except Unserved as error:
                compression.prompt, compression.error = None, error.with_traceback(None)

    def note_clamps(self, step: Step, chunk_tokens: int, on_target: Sequence[Job]) -> None:
        """Trace a clamp of the prefill chunk or the draft width, unless the last step had the same one.

        It also lowers each drafting job's `draft.granted_width`, the least width that it has had, to this step's.
        """
        wanted_width, width = self._planner.wanted_width(on_target), self._planner.granted_width(step)
        sizes = {
            "chunk_tokens": (self._planner.wanted_chunk(on_target), chunk_tokens),
            "draft_width": (wanted_width, width),
        }
        clamps = {what: granted for what, (requested, granted) in sizes.items() if granted < requested}
        for what, granted in sorted(clamps.items() - self._clamps.items()):
            self._trace.note("clamp", on_target[0], what=what, requested=sizes[what][0], granted=granted)
        self._clamps = clamps
        for job in (job for job in on_target if wanted_width and job.may_draft and job.machine.state is State.DECODING):
            job.draft.granted_width = min(job.draft.granted_width, width)

    def forget_clamps(self) -> None:
        """Have the next step's clamps traced even if the last step had them too."""
        self._clamps = {}

    def _grant_output(self, job: Job) -> None:
        """Set the job's output limit to what fits, after switching it to its compressed prompt if that is ready.

        Until then, its prompt counts as the longest that compression may leave. Raises Unserved if the prompt exceeds
        the context, or could not fit in memory even alone.
        """
        compression, prompt_tokens = job.compressing, job.prompt_tokens
        if compression:
            job.prompt, prompt_tokens = (), len(compression.prompt or ()) or compression.max_kept_tokens
        try:
            job.max_tokens = self._arrival.with_images(job.images).grant(
                prompt_tokens, job.asked_tokens, has_tools=job.has_tools
            )
        except Unserved as error:
            raise error.advising(compression.advice if compression else "") from None
        job.prompt_tokens = prompt_tokens
        if compression and compression.prompt:
            job.prompt, job.compression, job.compressing = compression.prompt, compression.use, None
