"""Drafts with a model's own multi-token prediction (MTP) block.

The block's first pass starts from the target's hidden state, and each later pass from the block's own output.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from engine.backends.runner import Feed
from engine.models.drafts import HiddenStateDraft
from engine.programs.program import Shape
from engine.scheduling.job import Job, Step
from engine.speculation.model_proposer import ModelProposer
from engine.speculation.proposal import Candidate, Proposal, extend


class MtpProposer(ModelProposer[HiddenStateDraft]):
    def after_step(self, shape: Shape, last_rows: Mapping[Job, int]) -> None:
        for job, row in last_rows.items():
            # The followup writes it, and is not waited for until the next draft.
            read_state = self._runner.read_later(shape, self._draft.target_state, range(row, row + 1))
            job.sequence.proposer_notes["read_target_state"] = read_state

    def propose(self, proposals: Sequence[Proposal], step: Step) -> None:
        states = {each: each.job.sequence.proposer_notes["read_target_state"]()[0] for each in proposals}

        def next_levels(growing: Sequence[Proposal]) -> list[list[Candidate]]:
            outputs, before = range(len(growing)), np.stack([states[each] for each in growing])
            shape = self._run(step, list(map(self._feed, growing)), outputs, [(self._draft.state_before, before)])
            read_states = self._runner.read_later(shape, self._draft.state_after, outputs)
            levels = self._candidates(shape, len(growing))
            states.update(zip(growing, read_states(), strict=True))
            return levels

        extend(proposals, next_levels)

    def _feed(self, proposal: Proposal) -> Feed:
        job = proposal.job
        position = job.computed_tokens - 1 + len(proposal.levels)
        return Feed(job.sequence.holdings, position, [proposal.last_token], advances=False, images=job.images)
