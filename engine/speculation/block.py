"""Drafts with a DFlash, DFlash 2 or DSpark model, which predicts a whole block of tokens in one pass."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

import numpy as np
from numpy.typing import NDArray

from engine.backends.runner import Feed
from engine.models.drafts.block import NOISE_FEATURES, BlockDraft
from engine.programs.operands import Rows
from engine.programs.program import Shape
from engine.scheduling.job import Job, Step
from engine.speculation.model_proposer import ModelProposer, output_rows_only
from engine.speculation.proposal import Candidate, Proposal, extend
from engine.speculation.selector import PairScores

ANCHOR_NOISE_LEVEL = 1000


class BlockProposer(ModelProposer[BlockDraft]):
    def propose(self, proposals: Sequence[Proposal], step: Step) -> None:
        feeds, skipped = [self._block(each.job) for each in proposals], self._draft.first_draft_row
        for proposal, feed in zip(proposals, feeds, strict=True):
            proposal.max_levels = min(proposal.max_levels, len(feed.tokens) - skipped)
        first_rows = accumulate((len(feed.tokens) for feed in feeds), initial=0)
        rows = [
            first + skipped + depth
            for proposal, first in zip(proposals, first_rows, strict=False)
            for depth in range(proposal.max_levels)
        ]
        shape = self._run(step, feeds, rows, self._noise(feeds))
        first_outputs = dict(
            zip(proposals, accumulate((each.max_levels for each in proposals), initial=0), strict=False)
        )
        if self._draft.markov:
            self._follow_markov(first_outputs, shape, len(rows))
            return
        if selector := self._draft.selector:
            pairs = self._runner.read(shape, self._draft.candidates, range(len(rows)))
            for proposal, first in first_outputs.items():
                PairScores(pairs[first : first + proposal.max_levels], selector.count).fill(proposal)
            return
        levels = self._candidates(shape, len(rows))
        for proposal, first in first_outputs.items():
            proposal.levels += takewhile(bool, levels[first : first + proposal.max_levels])
            proposal.branches = True

    def _block(self, job: Job) -> Feed:
        """Return the draft model's input for a job: its last token, and then mask tokens to fill the draft's block.

        The block is cut short near the job's output limit.
        """
        masks = [self._draft.mask_token] * min(self._draft.block_tokens - 1, job.room_tokens)
        tokens = [job.last_token, *masks]
        return Feed(job.sequence.holdings, job.computed_tokens, tokens, advances=False, images=job.images)

    def _noise(self, feeds: Sequence[Feed]) -> list[tuple[Rows, NDArray[np.float32]]]:
        """Return the noise-level inputs of a diffusion draft, as (scratch, values) pairs, or none if it takes none.

        They are a sinusoidal embedding of each row's level, which is 0 except in a feed's first row, and rows of ones.
        """
        if not self._draft.noise_inputs:
            return []
        features, ones = self._draft.noise_inputs
        levels = [ANCHOR_NOISE_LEVEL * (index == 0) for feed in feeds for index in range(len(feed.tokens))]
        angles = np.outer(levels, 10_000.0 ** -np.linspace(0, 1, NOISE_FEATURES // 2, endpoint=False))
        waves = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        return [(features, waves), (ones, np.ones((len(levels), ones.width), np.float32))]

    def _follow_markov(self, first_outputs: dict[Proposal, int], shape: Shape, outputs: int) -> None:
        """Fill the proposals by running DSpark's Markov head once for each position, given the best token before it.

        The draft's main pass had `outputs` output rows, and `first_outputs` has each proposal's first. A proposal stops
        once another position would not pay. If the draft has a confidence head, its output rescales each position's
        scores.
        """
        terms = self._draft.confidence_terms
        of_states = self._runner.read_later(shape, terms[0], range(outputs)) if terms else None

        def next_levels(growing: Sequence[Proposal]) -> list[list[Candidate]]:
            feeds = [Feed(each.job.sequence.holdings, 0, [each.last_token], advances=False) for each in growing]
            chosen = [first_outputs[each] + len(each.levels) for each in growing]
            self._runner.run(shape, self._runner.batches(feeds, output_rows_only(chosen)), followup=True)
            if of_states is None:
                return self._candidates(shape, len(growing))
            of_tokens = self._runner.read_later(shape, terms[1], range(len(growing)))
            levels, odds = self._candidates(shape, len(growing)), of_states()[chosen] + of_tokens()
            return list(map(_with_confidence, levels, (0.5 + 0.5 * np.tanh(odds[:, 0] / 2)).tolist()))

        extend(list(first_outputs), next_levels)


def _with_confidence(level: Sequence[Candidate], confidence: float) -> list[Candidate]:
    """Rescale one position's candidates so that the best one's score is `confidence`.

    The result is empty unless `confidence` is above 0.
    """
    if not level or not confidence > 0:
        return []
    return [Candidate(token, score * confidence / level[0].score) for token, score in level]
