"""Drafts with Gemma 4's assistant, which runs as an MTP block does, but stays at one position."""

from collections.abc import Sequence

from engine.backends.batch import Batch, SamplingRow
from engine.backends.runner import Feed
from engine.scheduling.job import Step
from engine.speculation.mtp import MtpProposer
from engine.speculation.proposal import Proposal


class AssistantProposer(MtpProposer):
    """Every pass has the rope position of the job's last token, and attends to the tokens before that.

    The last token has no KV yet, and a row attends to its own position. So the row is placed one position earlier, and
    only its rope is shifted.
    """

    def _feed(self, proposal: Proposal) -> Feed:
        job = proposal.job
        return Feed(job.sequence.holdings, job.computed_tokens - 1, [proposal.last_token], advances=False)

    def _batches(self, step: Step, feeds: Sequence[Feed], outputs: Sequence[SamplingRow]) -> list[Batch]:
        batches = super()._batches(step, feeds, outputs)
        for batch in batches:
            batch.rows = [row._replace(rope_shift=1) for row in batch.rows]
        return batches
