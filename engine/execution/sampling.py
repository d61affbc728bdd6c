"""Turns each job's sampling settings into the records that the sampling kernels read, and logits into top logprobs.

The kernels apply the penalties. They count a sequence's output for themselves, from a copy of it on their device (see
scheduling/histories.py), and find a row's draft tokens by following its parents. So a step sends only the last few
tokens of each sequence, once, however long its output and however many rows it has.
"""

from array import array
from collections.abc import Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import REPEAT_WINDOW_TOKENS, Biases, Penalties, SamplingRow, from_columns
from engine.errors import Unserved
from engine.protocol.constraint import Mask
from engine.protocol.request import BIAS, Logprob
from engine.scheduling.job import Job

STORED_AT_ONCE_TOKENS = 64  # A copy to a card costs more than sending this many tokens with each step.


class SamplingBatch:
    """The sampling settings, grammar masks, biases and penalties for every output row of one step."""

    def __init__(self) -> None:
        self.rows: list[SamplingRow] = []
        self.masks: list[Mask] = []
        self.penalties: list[Penalties] = []
        self.dropped_rows: set[int] = set()  # Draft tokens that a grammar could not follow. They must not be accepted.
        self._biases: list[NDArray[np.void]] = []
        self._first_biases: dict[int, int] = {}  # By the id of a Sampling, which the answers to one request share.

    def add(self, job: Job, first_row: int, tokens: Sequence[int] = (0,), parents: Sequence[int] = (-1,)) -> None:
        """Add the settings to sample a job's next token at `first_row`, and at each row of a draft tree rooted there.

        If the job's grammar or penalties raise, the rows are still sampled, so that the step goes on for the other
        jobs. The error is kept in `job.failure`, which fails the request. But if the grammar only cannot follow a draft
        token, its row joins `dropped_rows` instead, so that the token is not accepted.
        """
        _store_output(job)
        how, biases, penalties = job.sampling, (0, 0), -1
        try:
            biases, penalties = self._add_biases(job), self._add_penalties(job)
        except Exception as error:
            job.failure = error
        masks = self._add_masks(job, first_row, tokens, parents) if job.constraint else [-1] * len(tokens)
        shared = (how.temperature, min(how.top_k, 2**31 - 1), how.top_p, how.min_p, *biases)
        seed, wants_logprob = job.seed, job.top_logprobs is not None
        if len(masks) == 1:  # A fast path, since every decode step takes it.
            self.rows.append(SamplingRow(seed, first_row, *shared, masks[0], wants_logprob, penalties))
        else:
            columns = (*map(repeat, shared), masks, repeat(wants_logprob), repeat(penalties))
            self.rows += from_columns(SamplingRow, repeat(seed), range(first_row, first_row + len(masks)), *columns)

    def add_likeliest(self, row: int) -> None:
        """Add the settings to find the likeliest token at `row` and its log-probability, with no bias or mask."""
        self.rows.append(SamplingRow(0, row, 0, 0, 1, 0, 0, 0, wants_logprob=True))

    def biases(self) -> Biases:
        """Return the logit biases of all the requests, as one array."""
        if len(self._biases) > 1:
            return np.concatenate([each.view(np.uint8) for each in self._biases]).view(BIAS)
        return self._biases[0] if self._biases else ()

    def _add_biases(self, job: Job) -> tuple[int, int]:
        """Add the logit biases of a job's request, unless another of its jobs has, and return their start and count."""
        how = job.sampling
        if not how.logit_bias:
            return 0, 0
        if id(how) not in self._first_biases:
            self._biases.append(how.bias_array)
            self._first_biases[id(how)] = sum(map(len, self._biases[:-1]))
        return self._first_biases[id(how)], len(how.logit_bias)

    def _add_penalties(self, job: Job) -> int:
        """Add a job's penalties and return their index, or -1 if it has none."""
        how, sequence = job.sampling, job.sequence
        if how.repeat_penalty == 1 and not how.counts_output:
            return -1
        unstored_count = len(job.output) - sequence.stored_output_tokens if how.counts_output else 0
        recent_count = max(unstored_count, REPEAT_WINDOW_TOKENS if how.repeat_penalty != 1 else 0)
        self.penalties.append(
            Penalties(
                repeat=how.repeat_penalty,
                presence=how.presence_penalty,
                frequency=how.frequency_penalty,
                known_tokens=job.length,
                recent=job.tokens(job.length - recent_count, job.length),
                unstored_count=unstored_count,
                stored_count=sequence.stored_output_tokens,
                history=sequence.history,
            )
        )
        return len(self.penalties) - 1

    def _add_masks(self, job: Job, first_row: int, tokens: Sequence[int], parents: Sequence[int]) -> list[int]:
        """Add the grammar's mask for each row of a job's tree, and return their indices, with -1 where it has none."""
        assert job.constraint is not None
        indices, paths = [-1] * len(tokens), list[list[int]]()
        for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            paths.append(drafted := [] if parent < 0 else [*paths[parent], token])
            try:
                if not job.failure and (mask := job.constraint.mask(job.output, drafted)) is not None:
                    indices[node] = len(self.masks)
                    self.masks.append(mask)
            except Exception as error:
                if drafted and isinstance(error, Unserved):
                    self.dropped_rows.add(first_row + node)
                else:
                    job.failure = error
        return indices


def alternatives(logits: NDArray[np.float32], token: int, logprob: float, count: int) -> list[Logprob]:
    """Return the `count` likeliest tokens with their logprobs, which follow from the known `logprob` of `token`."""
    count = min(count, len(logits))
    tokens = np.argpartition(logits, -count)[-count:]
    logprobs = np.minimum(logits[tokens] - logits[token] + np.float32(logprob), 0)
    return sorted(map(Logprob, tokens.tolist(), logprobs.tolist()), key=lambda each: (-each.logprob, each.token))


def _store_output(job: Job) -> None:
    """Append a job's new output to its history on the device, if it has one and enough has gathered.

    Output is never taken back, so this need not be undone if the step fails.
    """
    sequence = job.sequence
    if sequence.history and len(job.output) - sequence.stored_output_tokens >= STORED_AT_ONCE_TOKENS:
        new = array("i", job.output[sequence.stored_output_tokens :])
        sequence.history.buffer.write(sequence.stored_output_tokens * new.itemsize, np.frombuffer(new, np.uint8))
        sequence.stored_output_tokens += len(new)
