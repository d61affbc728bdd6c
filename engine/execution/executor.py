"""Runs the actions that the scheduler plans, on the devices. Everything here blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat, takewhile

import numpy as np

from engine.backends.batch import Batch, Run, from_columns
from engine.backends.runner import Feed, Runner
from engine.errors import STEP_ERRORS, StateSpoiled
from engine.execution.encoding import ImageRunner
from engine.execution.pooling import run_pooled
from engine.execution.sampling import SamplingBatch, alternatives
from engine.memory.host import HostBuffer
from engine.memory.ledger import Buffer, Lease, Ledger
from engine.memory.transfer import Transfer
from engine.models.partition import MAIN
from engine.models.pooled_model import PooledModel
from engine.programs.program import Purpose, Shape
from engine.protocol.request import Logprob
from engine.scheduling.job import Action, Job, SampledToken, Step
from engine.speculation.speculator import Speculator
from engine.speculation.tree import Tree


def _buffer_for_move(lease: Lease) -> Buffer:
    # This runs under the ledger's lock, so committing a large snapshot's pages here could hold up the step loop.
    return HostBuffer(lease, commits=False)


class Executor:
    """Allocates an action's leases, and runs it: a transfer of cached state, or a step of the drafter and target."""

    def __init__(
        self,
        runner: Runner,
        speculator: Speculator,
        ledgers: Sequence[Ledger],
        host: Ledger,
        clock_s: Callable[[], float],
        allocate_on_host: Callable[[Lease], Buffer] = _buffer_for_move,
        images: ImageRunner | None = None,
    ) -> None:
        self._runner, self.model, self._speculator, self._clock_s = runner, runner.model, speculator, clock_s
        self._ledgers, self._host, self._allocate_on_host = ledgers, host, allocate_on_host
        self._images = images
        self._next_turn_s = 0.0  # The earliest time at which the drafter or the encoder may hold up other jobs again.

    @property
    def must_allocate(self) -> bool:
        """Whether any lease, on a device or on the host, still has no memory behind it."""
        return not all(ledger.all_allocated for ledger in self._ledgers)

    def allocate(self, action: Action) -> None:
        """Put memory behind every lease that has none yet or, for a transfer, only behind those that it copies to.

        Raises MemoryError if the system has none, and DeviceLost if weights must be loaded from a file that changed.
        """
        # A transfer may be what makes room for the other leases, so it needs only its own.
        self._runner.allocate({span.lease for span in action.targets} if isinstance(action, Transfer) else None)

    def work(self, transfer: Transfer) -> Iterator[None]:
        """Do a transfer, yielding after each piece. For a move, unlike all else here, this may run beside a step."""
        return transfer.work(partial(self._host.allocate_for_move, self._allocate_on_host))

    def run(self, action: Action) -> list[list[SampledToken]]:
        """Run a step or a transfer of cached state. Return a list of new tokens for each job that samples in it.

        The lists are in the order of `Step.sampled`, and a transfer has none. An error in one job's own work is not
        raised, but kept in `job.failure`.
        """
        if isinstance(action, Transfer):
            for _ in self.work(action):
                pass
            if action.error:
                raise action.error
            assert len(action.done) == len(action.parts), "a transfer's memory was released between two steps"
            return []
        if isinstance(self.model, PooledModel):
            run_pooled(self._runner, self.model, action)
            return [[] for _ in action.sampled]
        if action.scoring or action.encoding:
            self._prepare_prompts(action)
        return self._run_target(action) if action.rows else []

    def _prepare_prompts(self, step: Step) -> None:
        """Score the next windows of a prompt and encode the next image, as the step says, unless it is others' turn.

        Afterwards the other jobs get as much time as that took. That wait is skipped if the step has no other work. An
        error that concerns only one job is kept in `job.failure`.
        """
        if (started_s := self._clock_s()) < self._next_turn_s and step.rows:
            return
        tasks: dict[Job, Callable[[], None]] = {}
        if step.scoring and step.scoring.compressing:
            tasks[step.scoring] = step.scoring.compressing.advance
        if step.encoding and self._images:
            job, span = step.encoding
            tasks[job] = partial(self._images.encode, job.sequence, span)
        for job, task in tasks.items():
            try:
                task()
            except STEP_ERRORS:
                raise
            except Exception as error:
                job.failure = error
        self._next_turn_s = 2 * self._clock_s() - started_s

    def _write_images(self, step: Step, shape: Shape, runs: Sequence[Run]) -> None:
        """Write the embeddings of the step's image tokens to their rows of the target's input."""
        assert self._images is not None and self.model.image_rows is not None
        for job, run in zip(step.rows, runs, strict=True):
            start = run.computed_tokens
            for position, values in self._images.held(job.sequence, start, start + run.rows):
                self._runner.write(shape, self.model.image_rows, values, run.first_row + position - start)

    def _run_target(self, step: Step) -> list[list[SampledToken]]:
        """Load any unparked weights, propose draft tokens, run the target, and return each sampling job's new tokens.

        Those are its accepted draft tokens, which the target sampled too, and one more.

        After a plain MemoryError the step may be run again. After StateSpoiled it may not.
        """
        self._runner.fill()
        trees = self._speculator.draft(step)
        started_s = self._clock_s()
        sampling = SamplingBatch()
        batches = self._batches(step, trees, sampling)
        shape = self._runner.shape_for(batches, Purpose.VERIFY if trees else Purpose.PLAIN, step.shapes)
        if self._images:
            self._write_images(step, shape, batches[MAIN].runs)
        self._runner.run(shape, batches)

        has_advanced = not trees  # A step that verifies draft tokens leaves recurrent state to its followup.
        try:
            runs = dict(zip(step.rows, batches[MAIN].runs, strict=True))
            results = self._runner.sampled_tokens(shape, len(sampling.rows))
            output_of = {each.row: output for output, each in enumerate(sampling.rows)}
            tokens: dict[Job, list[int]] = {}  # By row, for each job that has a tree.
            paths: dict[Job, Sequence[int]] = {}  # The rows that stay in each job's sequence, counted from its first.
            for job, run in runs.items():
                if tree := trees.get(job):  # Every row of a tree is an output.
                    first = output_of[run.first_row]
                    tokens[job] = [token for token, _ in results[first : first + run.rows]]
                    paths[job] = _accepted_rows(run, tree, tokens[job], sampling)
                    continue
                paths[job] = range(run.rows)
                if job.prompt_logprobs and (positions := job.logprob_positions(run.rows)):
                    first = output_of[run.first_row + positions.start - run.computed_tokens]
                    job.new_logprobs = self._prompt_logprobs(job, positions, shape, first, results)
            new_tokens, last_rows = {}, {}
            for job in step.sampled:
                path, first_row = paths[job], runs[job].first_row
                outputs = [output_of[first_row + row] for row in (path if job in trees else path[-1:])]
                new_tokens[job] = self._sampled_tokens(job, shape, outputs, results)
                last_rows[job] = first_row + path[-1]

            if self._needs_followup(shape, paths):
                successors = _successors(step, tokens, new_tokens)
                accepted = list(batches)
                for site in {MAIN, *self._runner.followup_sites(shape)}:
                    accepted[site] = batches[site].with_accepted([*paths.values()], successors)
                self._runner.run(shape, accepted, followup=True)
                has_advanced = True
            seconds = self._clock_s() - started_s
            self._speculator.learn(step, shape, last_rows, new_tokens, len(batches[MAIN].rows), seconds)
            return list(new_tokens.values())
        except MemoryError as error:
            if has_advanced:
                raise StateSpoiled(*error.args) from error
            raise

    def _batches(self, step: Step, trees: Mapping[Job, Tree], sampling: SamplingBatch) -> list[Batch]:
        """Return the step's input for each device, and add the rows that are sampled to `sampling`."""
        feeds, first_row = [], 0
        for job, rows in step.rows.items():
            job.new_logprobs = ()  # A step that failed may have left some.
            holdings, start = job.sequence.holdings, job.sequence.computed_tokens
            if tree := trees.get(job):
                feeds.append(Feed(holdings, start, tree.tokens, tree.parents, advances=False, images=job.images))
                sampling.add(job, first_row, tree.tokens, tree.parents)
            else:
                # Beside trees, a prompt too leaves its state to the followup, so the step can still be run again.
                tokens = job.tokens(start, start + rows)
                feeds.append(Feed(holdings, start, tokens, advances=not trees, images=job.images))
                for position in job.logprob_positions(rows):
                    sampling.add_likeliest(first_row + position - start)
                if start + rows == job.length:
                    sampling.add(job, first_row + rows - 1)
            first_row += len(feeds[-1].tokens)
        return self._runner.batches(feeds, sampling.rows, sampling.biases(), sampling.masks, sampling.penalties)

    def _prompt_logprobs(
        self, job: Job, positions: range, shape: Shape, first_output: int, results: Sequence[tuple[int, float]]
    ) -> list[Logprob]:
        """Return the log-probability of the prompt token that follows each of `positions`.

        Their rows of the logits start at `first_output`, and `results` has each row's likeliest token with its
        log-probability. Any other token's follows from the difference of two logits, so a whole row is copied to the
        host only to find several alternatives.
        """
        logprobs = []
        for output, token in enumerate(job.tokens(positions.start + 1, positions.stop + 1), first_output):
            best, best_logprob = results[output]
            gap = self._runner.logit(shape, output, token) - self._runner.logit(shape, output, best)
            top: Sequence[Logprob] = [Logprob(best, best_logprob)] if job.top_logprobs == 1 else ()
            if (job.top_logprobs or 0) > 1:
                ranked = self._with_logprobs(job, shape, output, best, best_logprob).logprob
                top = ranked.top if ranked else ()
            logprobs.append(Logprob(token, float(gap + np.float32(best_logprob)), top))
        return logprobs

    def _sampled_tokens(
        self, job: Job, shape: Shape, outputs: Sequence[int], results: Sequence[tuple[int, float]]
    ) -> list[SampledToken]:
        """Return the tokens at these rows of the logits, with any log-probabilities that their job asked for."""
        if job.top_logprobs is None:
            return list(from_columns(SampledToken, [results[output][0] for output in outputs], repeat(None)))
        return [self._with_logprobs(job, shape, output, *results[output]) for output in outputs]

    def _with_logprobs(self, job: Job, shape: Shape, output: int, token: int, logprob: float) -> SampledToken:
        """Return a sampled token with the log-probabilities that its job asked for. `output` is its row of the logits.

        If finding the likeliest alternatives fails for this job alone, set `job.failure` and return the token without
        any.
        """
        if not job.top_logprobs:
            return SampledToken(token, None if job.top_logprobs is None else Logprob(token, logprob))
        [logits] = self._runner.read(shape, self.model.logits, range(output, output + 1))
        try:
            return SampledToken(token, Logprob(token, logprob, alternatives(logits, token, logprob, job.top_logprobs)))
        except STEP_ERRORS:
            raise
        except Exception as error:
            job.failure = error
            return SampledToken(token)

    def _needs_followup(self, shape: Shape, paths: Mapping[Job, Sequence[int]]) -> bool:
        """Whether a second program must run after the step, to write state for each job's accepted rows (`paths`).

        It must if the model has such a program even for steps without draft tokens. Otherwise only a step that verified
        draft tokens needs one: if the model has recurrent state, or if a job's accepted rows are not its first rows, so
        that their KV is in the wrong places.
        """
        if self.model.op_lists[Purpose.PLAIN, True].followup:
            return True
        return shape.purpose is Purpose.VERIFY and (
            self.model.recurrent_bytes > 0 or any(path[-1] >= len(path) for path in paths.values())
        )


def _accepted_rows(run: Run, tree: Tree, tokens: Sequence[int], sampling: SamplingBatch) -> Sequence[int]:
    """Return the rows of a job's draft tree that stay in its sequence, counted from the job's first row.

    They are its root and the path of draft tokens that match the `tokens` sampled at its rows, up to any that the job's
    grammar could not follow.
    """
    path = tree.accepted(tokens)
    if not sampling.dropped_rows:
        return path
    return list(takewhile(lambda index: run.first_row + index not in sampling.dropped_rows, path))


def _successors(
    step: Step, tree_tokens: Mapping[Job, Sequence[int]], new_tokens: Mapping[Job, Sequence[SampledToken]]
) -> list[int]:
    """Return the token that follows each row of a step: the next known one, or else the one sampled there."""
    successors: list[int] = []
    for job, rows in step.rows.items():
        if job in tree_tokens:
            successors += tree_tokens[job]
        else:
            start = job.computed_tokens + 1
            successors += job.tokens(start, start + rows) + [each.token for each in new_tokens.get(job, ())]
    return successors
