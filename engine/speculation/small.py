"""Guesses from a small model, a pass for each position."""

from collections.abc import Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary

from engine.memory.pool import Holding
from engine.models.division import MAIN
from engine.models.drafts.small import MOST_ROWS, SmallDraft
from engine.runner import Feed, Runner
from engine.scheduling.job import Job, Step
from engine.speculation.model_proposer import ModelProposer
from engine.speculation.proposal import Guess, Proposal, extend

MOST_BACKLOG_TOKENS = 1024  # A draft that has missed more would spend most of an answer catching up.


class SmallProposer(ModelProposer[SmallDraft]):
    """It takes in only tokens that are certain, so its own state never has to be rolled back."""

    def __init__(self, draft: SmallDraft, runner: Runner) -> None:
        super().__init__(draft, runner)
        self._stored = WeakKeyDictionary[Holding, int]()

    def read_prompts(self, step: Step) -> None:
        feeds = [self._unread(job, rows) for job, rows in step.rows.items() if job.may_draft]
        if feeds := [feed for feed in feeds if feed.tokens]:
            self._run(step, feeds, ())
            self._note(feeds)

    def propose(self, proposals: Sequence[Proposal], step: Step) -> None:
        share = MOST_ROWS // len(proposals)

        def next_levels(growing: Sequence[Proposal]) -> list[list[Guess]]:
            feeds = [self._guessed(each) if each.levels else self._unread(each.job, share) for each in growing]
            shape = self._run(step, feeds, (end - 1 for end in accumulate(len(feed.tokens) for feed in feeds)))
            self._note(feeds)
            levels = zip(growing, self._guesses(shape, len(feeds)), strict=True)
            return [[] if self._unread(each.job, 1).tokens else level for each, level in levels]

        for proposal in proposals if self._draft.is_recurrent else ():
            proposal.most_levels = min(proposal.most_levels, share)
        extend([each for each in proposals if self._unread(each.job, 1).tokens], next_levels)

    def _unread(self, job: Job, most_tokens: int) -> Feed:
        stored = self._stored.get(job.holdings[MAIN], 0)
        is_lost = job.stored - stored > MOST_BACKLOG_TOKENS
        return Feed(job.holdings, stored, [] if is_lost else job.tokens(stored, stored + most_tokens))

    def _guessed(self, proposal: Proposal) -> Feed:
        """Keys and values of guesses stay until they are overwritten. Recurrent state must meet them all again."""
        kept = 0 if self._draft.is_recurrent else len(proposal.levels) - 1
        return Feed(proposal.job.holdings, proposal.job.length + kept, proposal.spine[kept:], advances=False)

    def _note(self, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            if feed.advances:
                self._stored[feed.holdings[MAIN]] = feed.stored + len(feed.tokens)
