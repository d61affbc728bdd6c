"""Builds each step's draft trees. Their size is the least of what was asked for, what memory allows, and what pays."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, tee
from operator import attrgetter
from typing import TypeVarTuple

from engine.errors import STEP_ERRORS
from engine.models.drafts.base import MAX_DRAFTING_STREAMS
from engine.programs.program import Shape
from engine.scheduling.job import Job, SampledToken, Step
from engine.scheduling.trace import Log
from engine.settings import COPYING_WIDTH
from engine.speculation.acceptance import Acceptance, Calibration
from engine.speculation.pace import Pace
from engine.speculation.proposal import Proposal, Proposer
from engine.speculation.tree import Node, Tree, accepted_count, ranked_nodes
from statemachine import State

MAX_LOSS_STEPS = 3  # A draft model is paused once it has lately wasted the time of this many steps without drafts.
KEPT_CREDIT = 0.98  # How much of the running total of time saved is left after each step.
FIRST_PAUSE_STEPS, LONGEST_PAUSE_STEPS = 16, 256
COPYING_CHANCE = 0.5  # If a full width of the lookup's tokens are each this likely, the text is taken to be a copy.
SURE_TOKENS, SURE_CHANCE = 4, 0.8  # The draft model is skipped if this many of the lookup's tokens are this likely.

_CHANCE = attrgetter("chance")
Arguments = TypeVarTuple("Arguments")


@dataclass
class _Record:
    """One answer's record of speculation: how often its drafts are accepted, the time lately saved, and any pause.

    A proposer is paused for some steps when it has failed or lost time.
    """

    acceptance: Acceptance
    credit_steps: float = 0.0
    paused_steps: Counter[Proposer] = field(default_factory=Counter)
    next_pause_steps: int = FIRST_PAUSE_STEPS

    def sits_out(self, proposer: Proposer) -> bool:
        """Return whether a proposer is paused, and if so, count this step off its pause."""
        is_paused = self.paused_steps[proposer] > 0
        self.paused_steps[proposer] -= is_paused
        return is_paused

    def add_step(self, model: Proposer, saved_steps: float) -> None:
        """Add what the draft model saved in one step, in units of a plain step's time, to a decaying total.

        If that falls below -`MAX_LOSS_STEPS`, the model is paused. Each pause is longer than the last, up to a limit,
        until it has saved time again.
        """
        self.credit_steps = KEPT_CREDIT * self.credit_steps + saved_steps
        if self.credit_steps > MAX_LOSS_STEPS:
            self.next_pause_steps = FIRST_PAUSE_STEPS
        elif self.credit_steps < -MAX_LOSS_STEPS:
            self.credit_steps, self.paused_steps[model] = -MAX_LOSS_STEPS / 2, self.next_pause_steps
            self.next_pause_steps = min(4 * self.next_pause_steps, LONGEST_PAUSE_STEPS)


class Speculator:
    """Asks the proposers for draft tokens before a step, and learns from the results after it.

    There may be two: the lookup, which runs no model, and a draft model. Their tokens compete for the same rows.
    """

    def __init__(self, proposers: Sequence[Proposer], pace: Pace, clock_s: Callable[[], float], log_error: Log) -> None:
        self._lookup = next((each for each in proposers if each.is_free), None)
        self._model = next((each for each in proposers if not each.is_free), None)
        self._decoding_pace, self._clock_s, self._log_error = pace, clock_s, log_error
        self._calibrations = defaultdict[bool, Calibration](Calibration)  # For greedy answers, and for sampled ones.
        # Of the step in progress:
        self._pace = pace
        self._proposals: list[Proposal] = []
        self._nodes: list[Node] = []  # What it verifies.
        self._lookup_nodes: list[Node] = []  # What it would verify without the draft model.
        self._drafting_s = 0.0

    def draft(self, step: Step) -> dict[Job, Tree]:
        """Run the proposers, and return a draft tree for every job that decodes, or {} if no token is worth verifying.

        A job without draft tokens gets a tree of one row. It also lets the draft model read the step's prompts.
        """
        self._proposals, self._nodes, self._drafting_s = [], [], 0.0
        self._pace = self._decoding_pace.beside_prompts if step.prompt_rows else self._decoding_pace
        if self._model and step.draft_shapes and (step.prompt_rows or not step.width):
            self._try(self._model, step.rows, self._model.prefill, step)
        if not step.width or not self._pace.is_ready:
            return {}

        widths = {job: min(step.width, job.draft.requested_width, job.room_tokens) for job in step.drafting}
        min_chance = partial(self._pace.min_chance, len(step.drafting))
        proposals = [Proposal(job, width, self._record(job).acceptance, min_chance) for job, width in widths.items()]
        self._proposals = [each for each in proposals if each.max_levels]
        if self._lookup:
            self._try(self._lookup, widths, self._look_up, self._lookup, step, widths)
        self._lookup_nodes = self._nodes
        if self._model and step.draft_shapes:
            self._try(self._model, widths, self._run_model, self._model, step, widths)
        for node in self._nodes:
            node.job.draft.proposed += 1
        return {job: Tree.of(job, self._nodes) for job in step.drafting} if self._nodes else {}

    def learn(
        self,
        step: Step,
        shape: Shape,
        last_rows: Mapping[Job, int],
        sampled: Mapping[Job, Sequence[SampledToken]],
        rows: int,
        seconds: float,
    ) -> None:
        """Update the estimates of step time and acceptance, after the target has run `rows` rows in `seconds`.

        `sampled` has each job's new tokens, and `last_rows` the batch row of its last accepted one. It also lets the
        draft model read the step's scratch, and pauses it for jobs where it has lately lost time.
        """
        if self._model:
            self._try(self._model, last_rows, self._model.after_step, shape, last_rows)
        jobs, rows = step.drafting or step.rows, rows - step.prompt_rows
        streams, proposals, self._proposals = len(jobs), self._proposals, []
        if any(job.may_draft for job in jobs) and all(job.machine.state is State.DECODING for job in jobs):
            self._pace.learn_step(streams, rows, seconds)
        tokens = {job: [each.token for each in new] for job, new in sampled.items()}
        for proposal in proposals:
            proposal.learn(tokens[proposal.job])
        if self._model and (drafted := [each for each in proposals if each.levels]):
            self._pace.learn_pass(self._drafting_s / max(each.passes or len(each.levels) for each in drafted))
            saved_steps = self._saved_steps(streams, tokens, rows, seconds)
            for proposal in drafted:
                self._record(proposal.job).add_step(self._model, saved_steps)

    def _look_up(self, lookup: Proposer, step: Step, widths: Mapping[Job, int]) -> None:
        """Let the lookup propose, and choose the step's tokens."""
        lookup.propose(self._unpaused(lookup), step)
        self._nodes = self._worth_verifying(step, widths)
        self._widen_copies(step.width)

    def _widen_copies(self, step_width: int) -> None:
        """Raise the width of each job whose likely tokens fill its own width, or have the most rows of a full step.

        A job is left alone if memory has not granted the width that it asks for already.
        """
        jobs = [node.job for node in self._nodes if node.chance >= COPYING_CHANCE]
        counts = {job: jobs.count(job) for job in set(jobs)}
        for job, count in counts.items():
            leads_full_step = len(jobs) == step_width and count == max(counts.values())
            if count == job.draft.requested_width or (leads_full_step and step_width >= job.draft.requested_width):
                job.widen(COPYING_WIDTH)

    def _run_model(self, model: Proposer, step: Step, widths: Mapping[Job, int]) -> None:
        """Let the draft model propose for the oldest few jobs that need it, and choose the step's tokens again."""
        needy = (each for each in self._unpaused(model) if not _is_sure(each) or model.must_run(each.job))
        if proposals := list(islice(needy, MAX_DRAFTING_STREAMS)):
            started_s = self._clock_s()
            model.propose(proposals, step)
            self._drafting_s = self._clock_s() - started_s
            self._nodes = self._worth_verifying(step, widths)

    def _saved_steps(self, streams: int, tokens: Mapping[Job, Sequence[int]], rows: int, seconds: float) -> float:
        """Return the time, in plain steps, that the draft model saved in a step, compared with the lookup alone."""
        seconds = min(seconds, 2 * self._pace.step_s(rows))  # Anything longer was probably held up by other programs.
        extra_s = seconds + self._drafting_s - self._pace.step_s(streams + len(self._lookup_nodes))
        extra_tokens = sum(len(new) - 1 - accepted_count(self._lookup_nodes, job, new) for job, new in tokens.items())
        return extra_tokens / streams - self._pace.delay_weight * extra_s / self._pace.step_s(streams)

    def _worth_verifying(self, step: Step, widths: Mapping[Job, int]) -> list[Node]:
        ranked, kept = tee(ranked_nodes(self._proposals, widths, step.width))
        count = self._pace.nodes_worth_verifying(len(widths), map(_CHANCE, ranked), self._drafting_s)
        return list(islice(kept, count))

    def _unpaused(self, proposer: Proposer) -> list[Proposal]:
        """Return the proposals of the jobs for which a proposer is not paused, and count down the others' pauses."""
        return [each for each in self._proposals if not self._record(each.job).sits_out(proposer)]

    def _try(
        self, proposer: Proposer, jobs: Iterable[Job], call: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> None:
        """Call `call(*arguments)`. If it raises, log that, drop this step's proposals, and pause `proposer` for `jobs`.

        No answer depends on a proposer, so only MemoryError, DeviceLost and InterruptedError are raised again.
        """
        try:
            call(*arguments)
        except STEP_ERRORS:
            raise
        except Exception as error:
            self._log_error("proposer_failed", exc_info=error)
            for job in jobs:
                self._record(job).paused_steps[proposer] = LONGEST_PAUSE_STEPS
            self._proposals, self._nodes = [], []

    def _record(self, job: Job) -> _Record:
        notes = job.sequence.proposer_notes
        if "record" not in notes:
            notes["record"] = _Record(Acceptance(self._calibrations[job.sampling.temperature > 0]))
        record: _Record = notes["record"]
        return record


def _is_sure(proposal: Proposal) -> bool:
    """Whether the tokens proposed so far are so likely that a draft model could add little."""
    return len(proposal.likeliest_path((), SURE_CHANCE, SURE_TOKENS)) == SURE_TOKENS
