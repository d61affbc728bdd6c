"""From a request's sampling to the draws that kernels follow, and from logits to what is reported."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.constraint import Mask
from engine.programs.batch import Adjustment, Draw
from engine.request import Logprob
from engine.scheduling.job import Job

REPEAT_WINDOW_TOKENS = 64


class Draws:
    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self.adjustments: list[Adjustment] = []
        self.masks: list[Mask] = []

    def add(self, job: Job, row: int, drafted: Sequence[int] = ()) -> None:
        """For the token that would follow, had the job already given these drafted ones."""
        first, how = len(self.adjustments), job.sampling
        if how.repeat_penalty != 1 or how.presence_penalty or how.frequency_penalty or how.logit_bias:
            self.adjustments += _adjustments(job, drafted)
        filters = (how.temperature, min(how.top_k, 2**31 - 1), how.top_p, how.min_p)
        adjustments, mask_index = (first, len(self.adjustments) - first), -1
        if job.constraint and (mask := job.constraint.mask(job.output, drafted)) is not None:
            mask_index = len(self.masks)
            self.masks.append(mask)
        self.draws.append(Draw(job.seed, row, *filters, *adjustments, mask_index, job.top_logprobs is not None))


def alternatives(logits: NDArray[np.float32], token: int, logprob: float, count: int) -> list[Logprob]:
    """The likeliest tokens, measured from one whose log-probability is known."""
    count = min(count, len(logits))
    tokens = np.argpartition(logits, -count)[-count:]
    logprobs = np.minimum(logits[tokens] - logits[token] + np.float32(logprob), 0)
    return sorted(map(Logprob, tokens.tolist(), logprobs.tolist()), key=lambda each: (-each.logprob, each.token))


def _adjustments(job: Job, drafted: Sequence[int]) -> Iterator[Adjustment]:
    how, recent, counts = job.sampling, set(), Counter[int]()
    if how.repeat_penalty != 1:
        recent = set([*job.tokens(job.length - REPEAT_WINDOW_TOKENS, job.length), *drafted][-REPEAT_WINDOW_TOKENS:])
    if how.presence_penalty or how.frequency_penalty:
        counts = job.output_counts.copy()
        counts.update(drafted)
    for token in {*recent, *counts, *how.logit_bias}:
        shift = how.logit_bias.get(token, 0.0)
        if token in counts:
            shift -= how.presence_penalty + how.frequency_penalty * counts[token]
        yield Adjustment(token, how.repeat_penalty if token in recent else 1.0, shift)
