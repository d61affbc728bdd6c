"""Drafts with a separate small model, which takes one pass for each position."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from engine.backends.runner import Feed
from engine.models.drafts.small import MAX_ROWS, SmallDraft
from engine.scheduling.job import Job, Step
from engine.speculation.model_proposer import ModelProposer
from engine.speculation.proposal import Candidate, Proposal, extend

MAX_BACKLOG_TOKENS = 1024  # A draft that has missed more would spend most of an answer catching up.
MAX_IDLE_TOKENS = 256  # How far it may fall behind while the lookup does the drafting.


class SmallProposer(ModelProposer[SmallDraft]):
    """Runs a small draft model. Only accepted tokens advance its state, so that never has to be rolled back."""

    def prefill(self, step: Step) -> None:
        reading = (job for job in step.rows if job.may_draft and job not in step.drafting)
        feeds = {job: self._pending(job, step.rows[job]) for job in reading}
        if feeds := {job: feed for job, feed in feeds.items() if feed.tokens}:
            self._run(step, list(feeds.values()), ())
            _record_progress(feeds.items())

    def must_run(self, job: Job) -> bool:
        return job.computed_tokens - job.sequence.draft_computed_tokens > MAX_IDLE_TOKENS

    def propose(self, proposals: Sequence[Proposal], step: Step) -> None:
        share = MAX_ROWS // len(proposals)

        def next_levels(growing: Sequence[Proposal]) -> list[list[Candidate]]:
            feeds = [self._drafted(each) if each.levels else self._pending(each.job, share) for each in growing]
            shape = self._run(step, feeds, (end - 1 for end in accumulate(len(feed.tokens) for feed in feeds)))
            _record_progress(zip((each.job for each in growing), feeds, strict=True))
            levels = zip(growing, self._candidates(shape, len(feeds)), strict=True)
            return [[] if self._pending(each.job, 1).tokens else level for each, level in levels]

        for proposal in proposals if self._draft.is_recurrent else ():
            proposal.max_levels = min(proposal.max_levels, share)
        extend([each for each in proposals if self._pending(each.job, 1).tokens], next_levels)

    def _pending(self, job: Job, max_tokens: int) -> Feed:
        """Return the draft model's next input: up to `max_tokens` of the prompt and output that it has yet to read.

        The input has no tokens if the draft model is more than `MAX_BACKLOG_TOKENS` behind the target.
        """
        computed_tokens = job.sequence.draft_computed_tokens
        is_lost = job.computed_tokens - computed_tokens > MAX_BACKLOG_TOKENS
        tokens = [] if is_lost else job.tokens(computed_tokens, computed_tokens + max_tokens)
        last_token = self._draft.vocabulary_size - 1  # It stands in for the padding that only the target has.
        return Feed(job.sequence.holdings, computed_tokens, [min(token, last_token) for token in tokens])

    def _drafted(self, proposal: Proposal) -> Feed:
        """Return the input for the next position: the latest draft token, or all of them for a recurrent model.

        The KV of earlier draft tokens stays until it is overwritten, but recurrent state does not keep them.
        """
        kept = 0 if self._draft.is_recurrent else len(proposal.levels) - 1
        return Feed(
            proposal.job.sequence.holdings, proposal.job.length + kept, proposal.best_path[kept:], advances=False
        )


def _record_progress(feeds: Iterable[tuple[Job, Feed]]) -> None:
    for job, feed in feeds:
        if feed.advances:
            job.sequence.draft_computed_tokens = feed.computed_tokens + len(feed.tokens)
